"""What one walk over a layer finds, kept for as long as the layer stays the same."""

import operator

from paddle import nn
from paddle.nn.layer.rnn import RNNBase

from thinc_shims.backend.changes import ChangeDetector, Uncopied

from .static import has_loaded_program, static_functions
from .variables import dropout_rates, named_tensors

_is_stopped = operator.attrgetter("stop_gradient")


class Contents(Uncopied):
    def __init__(self, module: nn.Layer) -> None:
        self.layers = module.sublayers(include_self=True)
        self.named = tuple(named_tensors(module))
        self.functions = static_functions(self.layers)
        self.is_static = bool(self.functions) or has_loaded_program(self.layers)
        self.needs_guards = any(isinstance(x, nn.Embedding | RNNBase) for x in self.layers)
        self.dropouts = dropout_rates(self.layers)
        self.is_lazy = any(
            type(layer)._build_once is not nn.Layer._build_once and not layer._built
            for layer in self.layers
        )
        parameters = [x for layer in self.layers for x in layer._parameters.values()]
        self.first_float = next(
            (x for x in parameters if x is not None and x.is_floating_point()), None
        )
        # The frozen ones too, so that no gradient is left on them.
        kinds = {id(x): (x, kind) for _, x, kind in self.named if kind in ("trainable", "frozen")}
        self.weights = [x for x, _ in kinds.values()]
        self.trains = [kind == "trainable" for _, kind in kinds.values()]
        self._stopped = list(map(_is_stopped, self.weights))
        tables = [table for x in self.layers for table in (x._parameters, x._buffers)]
        # A tensor that has no value yet is left out, and gets one without any table changing.
        is_whole = all(x is None or x._is_initialized() for each in tables for x in each.values())
        names = ("_sub_layers", "_parameters", "_buffers", "__dict__")
        self._watch = ChangeDetector(self.layers, *names) if is_whole else None

    def is_current(self) -> bool:
        return (
            self._watch is not None
            and self._watch.is_current()
            and list(map(_is_stopped, self.weights)) == self._stopped
        )
