"""The layers and tensors of a module, cached for as long as the module stays the same."""

import operator
from typing import Any

import torch
from torch.nn.parameter import is_lazy

from thinc_shims.backend.changes import Uncopied
from thinc_shims.backend.contract import Kind, Variable
from thinc_shims.backend.modes import dropout_attributes

from . import _compat

_LOOKUPS = (torch.nn.Embedding, torch.nn.EmbeddingBag)
_WITH_DROPOUT = (torch.nn.MultiheadAttention, torch.nn.RNNBase)
_trains = operator.attrgetter("requires_grad")


class Contents(Uncopied):
    """The result of one walk over a module."""

    def __init__(self, module: torch.nn.Module) -> None:
        self.module = module
        self.layers: list[Any] = list(module.modules())
        self.tensors: list[tuple[str, torch.Tensor]] = []  # This has the lazy ones too.
        self._variables: list[Variable] = []
        self.parameters: list[torch.Tensor] = []
        # This is the first float weight of a layer that could take floats.
        self.first_float: torch.Tensor | None = None
        prefixes, layers = zip(*module.named_modules(remove_duplicate=False), strict=True)
        tables = _compat.tensor_tables(layers)
        for prefix, layer, (parameters, buffers) in zip(prefixes, layers, tables, strict=True):
            for name, tensor in (*parameters.items(), *buffers.items()):
                if tensor is not None:
                    path = _compat.plain_path(f"{prefix}.{name}") if prefix else name
                    self._add(path, layer, name, tensor, name in parameters)
        self.variables = tuple(self._variables)
        rates = ((_compat.dropout_classes(), "p"), (_WITH_DROPOUT, "dropout"))
        self.dropouts = dropout_attributes(self.layers, rates)
        self.is_lazy = any(
            layer.has_uninitialized_params()
            for layer in self.layers
            if isinstance(layer, torch.nn.modules.lazy.LazyModuleMixin)
        )
        self._trained = list(map(_trains, self.parameters))
        # A lazy tensor changes in place, which no table shows.
        can_watch = len(self.tensors) == len(self.variables)
        self._watch = _compat.change_detector(self.layers) if can_watch else None

    def _add(
        self, path: str, layer: Any, name: str, tensor: torch.Tensor, is_parameter: bool
    ) -> None:
        self.tensors.append((path, tensor))
        kind: Kind = "buffer"
        if is_parameter:
            kind = "trainable" if tensor.requires_grad else "frozen"
            self.parameters.append(tensor)
            takes_floats = tensor.is_floating_point() and not isinstance(layer, _LOOKUPS)
            if takes_floats and self.first_float is None:
                self.first_float = tensor
        elif _compat.is_transient(layer, name):
            kind = "transient"
        if not is_lazy(tensor):
            self._variables.append((path, tensor, kind))

    def describes(self, module: torch.nn.Module) -> bool:
        """Tell whether another walk over `module` would find the same."""
        return (
            module is self.module
            and self._watch is not None
            and self._watch.is_current()
            and list(map(_trains, self.parameters)) == self._trained
        )
