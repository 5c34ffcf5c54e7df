"""What one walk over a Keras model finds, kept for as long as the model stays the same."""

import operator
from collections.abc import Hashable

import keras
from keras import layers as stock
from keras.src.layers.rnn.dropout_rnn_cell import DropoutRNNCell

from ..backend import Variable
from ..watching import Transient, Watch
from . import adapted
from .paths import variable_paths

_DROPOUT_RATES = (
    ((stock.Dropout, stock.AlphaDropout, stock.GaussianDropout), "rate"),
    (stock.MultiHeadAttention, "_dropout"),
    ((stock.Attention, stock.GroupQueryAttention, DropoutRNNCell), "dropout"),
)
_LISTS = ("_layers", "_trainable_variables", "_non_trainable_variables", "_seed_generators")
_trains = operator.attrgetter("_trainable")
_mode = operator.attrgetter("_trainable", "dtype_policy.name")


class Contents(Transient):
    def __init__(self, module: keras.Layer) -> None:
        self.layers: list[keras.Layer] = module._flatten_layers()
        self.dropouts = [
            (x, name) for x in self.layers for kind, name in _DROPOUT_RATES if isinstance(x, kind)
        ]
        self._adapted = [layer for layer in self.layers if hasattr(type(layer), "adapt")]
        self._paths = list(variable_paths(module))
        self._switches = [module, *[variable for _, variable, _ in self._paths]]
        self._listed: tuple[list[bool], tuple[Variable, ...]] = ([], ())
        self.is_current = Watch(self.layers, *_LISTS, dicts=False).is_current

    def variables(self) -> tuple[Variable, ...]:
        if (switches := list(map(_trains, self._switches))) != self._listed[0]:
            pairs = zip(self._paths, switches[1:], strict=True)
            listed = [
                (path, variable, "trainable" if switches[0] and trains else kind)
                for (path, variable, kind), trains in pairs
            ]
            self._listed = (switches, tuple(listed))
        return self._listed[1]

    def settings(self) -> Hashable:
        """The Python state that a compiled graph of the model has built in."""
        rates = [getattr(layer, attribute) for layer, attribute in self.dropouts]
        return (*rates, *map(_mode, self.layers), adapted.constants(self._adapted))
