"""The sublayers and tensors of a layer, cached for as long as the layer stays the same."""

import operator

from paddle import nn

from thinc_shims.backend.changes import Uncopied

from . import _compat
from .static import static_functions
from .variables import dropout_rates, named_tensors

_is_stopped = operator.attrgetter("stop_gradient")


class Contents(Uncopied):
    """The result of one walk over a layer."""

    def __init__(self, module: nn.Layer) -> None:
        self.layers = module.sublayers(include_self=True)
        self.named = tuple(named_tensors(module))
        self.functions = static_functions(self.layers)
        self.is_static = bool(self.functions) or _compat.has_loaded_program(self.layers)
        guarded = (nn.Embedding, _compat.RECURRENT.value)
        self.needs_guards = any(isinstance(x, guarded) for x in self.layers)
        self.dropouts = dropout_rates(self.layers)
        self.is_lazy = _compat.has_unbuilt_layer(self.layers)
        tables = _compat.tensor_tables(self.layers)
        parameters = [x for own, _ in tables for x in own.values()]
        self.first_float = next(
            (x for x in parameters if x is not None and x.is_floating_point()), None
        )
        # The frozen weights are listed too, so that no gradient is left on them.
        kinds = {id(x): (x, kind) for _, x, kind in self.named if kind in ("trainable", "frozen")}
        self.weights = [x for x, _ in kinds.values()]
        self.trains = [kind == "trainable" for _, kind in kinds.values()]
        self._stopped = list(map(_is_stopped, self.weights))
        held = [x for pair in tables for table in pair for x in table.values() if x is not None]
        # A tensor that has no value yet is left out, and gets one without any table changing.
        is_whole = all(map(_compat.IS_INITIALIZED.value, held))
        self._watch = _compat.change_detector(self.layers) if is_whole else None

    def is_current(self) -> bool:
        """Tell whether another walk over the layer would find the same."""
        return (
            self._watch is not None
            and self._watch.is_current()
            and list(map(_is_stopped, self.weights)) == self._stopped
        )
