"""What one walk over a Keras model finds, kept for as long as the model stays the same."""

import operator
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import keras
from keras import layers as stock

from thinc_shims.backend.changes import ChangeDetector, Uncopied
from thinc_shims.backend.contract import Kind, Variable
from thinc_shims.backend.modes import dropout_attributes

from . import _compat, members, preprocessing
from .calling import is_graph


class Contents(Uncopied):
    """A model's layers, variables and dropout rates. `is_current` tells whether they still are."""

    def __init__(self, module: keras.Layer) -> None:
        self.layers = members.flatten(module)
        self.dropouts = _dropouts(self.layers)
        self._adapted = [layer for layer in self.layers if hasattr(type(layer), "adapt")]
        self._paths = list(variable_paths(module))
        self._switches = [module, *[variable for _, variable, _ in self._paths]]
        self._listed: tuple[list[bool], tuple[Variable, ...]] = ([], ())
        trainable = _compat.trainable_attribute([*self.layers, *self._switches])
        self._trains = operator.attrgetter(trainable)
        self._mode = operator.attrgetter(trainable, "dtype_policy")
        self._modes: tuple[list[Any], Hashable] = ([], ())
        self.is_current = self._change_test(module)

    def _change_test(self, module: keras.Layer) -> Callable[[], bool]:
        if (lists := _compat.tracked_lists(module)) is not None:
            return ChangeDetector(self.layers, *lists, dicts=False).is_current
        # A walk over the attributes misses what a layer keeps elsewhere, such as in a set.
        if {id(variable) for _, variable, _ in self._paths} != set(map(id, module.variables)):
            _compat.require_tracked_lists(module)

        def ids() -> list[int]:
            return list(map(id, [*members.flatten(module), *module.variables]))

        before = ids()
        return lambda: ids() == before

    def variables(self, is_checked: bool = False) -> tuple[Variable, ...]:
        if is_checked and self._listed[0]:
            return self._listed[1]
        if (switches := list(map(self._trains, self._switches))) != self._listed[0]:
            pairs = zip(self._paths, switches[1:], strict=True)
            listed = [
                (path, variable, "trainable" if switches[0] and trains else kind)
                for (path, variable, kind), trains in pairs
            ]
            self._listed = (switches, tuple(listed))
        return self._listed[1]

    def settings(self) -> Hashable:
        """Return the Python state that a compiled graph of the model has built in."""
        rates = [getattr(layer, attribute) for layer, attribute in self.dropouts]
        if (modes := list(map(self._mode, self.layers))) != self._modes[0]:
            self._modes = (modes, tuple([(trains, policy.name) for trains, policy in modes]))
        return (*rates, self._modes[1], preprocessing.constants(self._adapted))


def _dropouts(layers: list[keras.Layer]) -> list[tuple[keras.Layer, str]]:
    rates = (
        ((stock.Dropout, stock.AlphaDropout, stock.GaussianDropout), "rate"),
        (stock.MultiHeadAttention, _compat.attention_rate_attribute(layers)),
        ((stock.Attention, stock.GroupQueryAttention, _compat.dropout_cells()), "dropout"),
    )
    return dropout_attributes(layers, rates)


def variable_paths(layer: keras.Layer, prefix: str = "") -> Iterator[Variable]:
    """Yield each variable with its path, and the kind that it has while it is not trainable."""
    yield from ((prefix + path, variable, kind) for path, variable, kind in own_paths(layer))
    for path, each in sublayer_paths(layer):
        yield from variable_paths(each, f"{prefix}{path}.")


def own_paths(layer: keras.Layer) -> Iterator[Variable]:
    """Yield a layer's own variables with their paths, and not those of its sublayers."""
    trainable, others = members.own_variables(layer)
    generators = members.seed_generators(layer)
    names = _attribute_names(layer) if trainable or others or generators else {}
    for index, variable in enumerate([*trainable, *others]):
        kind: Kind = "frozen" if index < len(trainable) else "buffer"
        yield from ((x, variable, kind) for x in names.get(id(variable), [f"_variables.{index}"]))
    for index, generator in enumerate(generators):
        yield names.get(id(generator), [f"_seeds.{index}"])[0], generator.state, "rng"


def sublayer_paths(layer: keras.Layer) -> list[tuple[str, keras.Layer]]:
    """List the layers just below this one, under each of their paths."""
    inner = [each for each in members.sublayers(layer) if not isinstance(each, stock.InputLayer)]
    if not inner or is_graph(layer):
        return [(f"layers.{index}", each) for index, each in enumerate(inner)]
    names = _attribute_names(layer)
    return [
        (x, each) for i, each in enumerate(inner) for x in names.get(id(each), [f"_layers.{i}"])
    ]


def _attribute_names(layer: keras.Layer) -> dict[int, list[str]]:
    names: dict[int, list[str]] = {}
    for name, item in members.named(layer):
        names.setdefault(id(item), []).append(name)
    return names
