"""What one walk over a Keras model finds, kept for as long as the model stays the same."""

import operator
from collections.abc import Hashable, Iterator
from typing import Any

import keras
from keras import layers as stock
from keras.src.layers.rnn.dropout_rnn_cell import DropoutRNNCell

from thinc_shims.backend.changes import ChangeDetector, Uncopied
from thinc_shims.backend.contract import Kind, Variable
from thinc_shims.backend.modes import dropout_attributes

from . import preprocessing
from .calling import is_graph

_DROPOUT_RATES = (
    ((stock.Dropout, stock.AlphaDropout, stock.GaussianDropout), "rate"),
    (stock.MultiHeadAttention, "_dropout"),
    ((stock.Attention, stock.GroupQueryAttention, DropoutRNNCell), "dropout"),
)
_LISTS = ("_layers", "_trainable_variables", "_non_trainable_variables", "_seed_generators")
_trains = operator.attrgetter("_trainable")
_mode = operator.attrgetter("_trainable", "dtype_policy.name")


class Contents(Uncopied):
    def __init__(self, module: keras.Layer) -> None:
        self.layers: list[keras.Layer] = module._flatten_layers()
        self.dropouts = dropout_attributes(self.layers, _DROPOUT_RATES)
        self._adapted = [layer for layer in self.layers if hasattr(type(layer), "adapt")]
        self._paths = list(variable_paths(module))
        self._switches = [module, *[variable for _, variable, _ in self._paths]]
        self._listed: tuple[list[bool], tuple[Variable, ...]] = ([], ())
        self.is_current = ChangeDetector(self.layers, *_LISTS, dicts=False).is_current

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
        return (*rates, *map(_mode, self.layers), preprocessing.constants(self._adapted))


_BOOKKEEPING = {
    "_layers",
    "_modules",
    "_trainable_variables",
    "_non_trainable_variables",
    "_seed_generators",
}


def variable_paths(layer: keras.Layer, prefix: str = "") -> Iterator[Variable]:
    """Each variable with the kind that it has while it is not trainable."""
    attributes: dict[int, list[str]] = {}
    # Under torch, the layers that are attributes lie in `_modules`.
    for key, value in (vars(layer) | vars(layer).get("_modules", {})).items():
        if key not in _BOOKKEEPING and not key.startswith("_self_"):
            short = key if key.lstrip("_") in vars(layer) else key.lstrip("_")
            for name, item in _attributes(short, value):
                attributes.setdefault(id(item), []).append(name)

    def paths(group: str, index: int, item: Any) -> list[str]:
        return [prefix + name for name in attributes.get(id(item), [f"_{group}.{index}"])]

    for index, variable in enumerate(
        [*layer._trainable_variables, *layer._non_trainable_variables]
    ):
        kind: Kind = "frozen" if index < len(layer._trainable_variables) else "buffer"
        yield from ((path, variable, kind) for path in paths("variables", index, variable))
    for index, generator in enumerate(layer._seed_generators):
        yield paths("seeds", index, generator)[0], generator.state, "rng"
    # A Sequential also tracks the functional model that it builds over its own layers.
    inner = [
        each
        for each in layer._layers
        if not isinstance(each, keras.layers.InputLayer)
        and each is not vars(layer).get("_functional")
    ]
    for index, each in enumerate(inner):
        for path in (
            [f"{prefix}layers.{index}"] if is_graph(layer) else paths("layers", index, each)
        ):
            yield from variable_paths(each, f"{path}.")


def _attributes(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, keras.Variable | keras.Layer | keras.random.SeedGenerator):
        yield name, value
    elif isinstance(value, list | tuple | dict):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            if isinstance(key, str | int):
                yield from _attributes(f"{name}.{key}", item)
