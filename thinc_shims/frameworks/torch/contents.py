"""What one walk over a module finds, kept for as long as the module stays the same."""

import operator
from typing import Any

import torch
from torch.nn.parameter import is_lazy

from thinc_shims.backend.changes import ChangeDetector, Uncopied
from thinc_shims.backend.contract import Kind, Variable
from thinc_shims.backend.modes import dropout_attributes

_TABLES = ("_modules", "_parameters", "_buffers")
_LOOKUPS = (torch.nn.Embedding, torch.nn.EmbeddingBag)
_DROPOUT_RATES = (
    (torch.nn.modules.dropout._DropoutNd, "p"),
    ((torch.nn.MultiheadAttention, torch.nn.RNNBase), "dropout"),
)
_trains = operator.attrgetter("requires_grad")


def plain_path(path: str) -> str:
    """Without the step that `torch.compile` adds, so that compiled and plain models share files."""
    return path.replace("_orig_mod.", "")


class Contents(Uncopied):
    def __init__(self, module: torch.nn.Module) -> None:
        self.module = module
        self.layers: list[Any] = list(module.modules())
        self.tensors: list[tuple[str, torch.Tensor]] = []  # Lazy ones too.
        self._variables: list[Variable] = []
        self.parameters: list[torch.Tensor] = []
        self.first_float: torch.Tensor | None = None  # Of a layer that could take floats.
        for prefix, layer in module.named_modules(remove_duplicate=False):
            for name, tensor in (*layer._parameters.items(), *layer._buffers.items()):
                if tensor is not None:
                    self._add(
                        plain_path(f"{prefix}.{name}") if prefix else name, layer, name, tensor
                    )
        self.variables = tuple(self._variables)
        self.dropouts = dropout_attributes(self.layers, _DROPOUT_RATES)
        self.is_lazy = any(
            layer.has_uninitialized_params()
            for layer in self.layers
            if isinstance(layer, torch.nn.modules.lazy.LazyModuleMixin)
        )
        self._trained = list(map(_trains, self.parameters))
        # A lazy tensor changes in place, and a script module keeps its tables in C++.
        can_watch = len(self.tensors) == len(self.variables) and all(
            isinstance(getattr(layer, name), dict) for layer in self.layers for name in _TABLES
        )
        self._watch = ChangeDetector(self.layers, *_TABLES) if can_watch else None

    def _add(self, path: str, layer: Any, name: str, tensor: torch.Tensor) -> None:
        self.tensors.append((path, tensor))
        kind: Kind = "buffer"
        if name in layer._parameters:
            kind = "trainable" if tensor.requires_grad else "frozen"
            self.parameters.append(tensor)
            takes_floats = tensor.is_floating_point() and not isinstance(layer, _LOOKUPS)
            if takes_floats and self.first_float is None:
                self.first_float = tensor
        elif name in getattr(layer, "_non_persistent_buffers_set", ()):
            kind = "transient"
        if not is_lazy(tensor):
            self._variables.append((path, tensor, kind))

    def describes(self, module: torch.nn.Module) -> bool:
        return (
            module is self.module
            and self._watch is not None
            and self._watch.is_current()
            and list(map(_trains, self.parameters)) == self._trained
        )
