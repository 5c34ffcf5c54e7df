"""The table of operators.

A rule is a function. Its positional parameters are the node's inputs, and its keyword-only
parameters are the attributes that it honours, with ONNX's defaults. Any other is refused.
"""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import numpy
import tensorflow as tf

from . import values
from .values import Permuted, is_constant, is_few, is_partial

Function = Callable[..., Any]


class OperatorRule:
    """A rule for one operator, which is run at once where all of its inputs are constants."""

    def __init__(self, function: Function) -> None:
        self.function = function
        parameters = inspect.signature(function).parameters.values()
        self.attributes = {p.name for p in parameters if p.kind is p.KEYWORD_ONLY}
        self._inputs = [p for p in parameters if p.kind is not p.KEYWORD_ONLY]

    def __call__(self, inputs: Sequence[Any], attributes: dict[str, Any]) -> Any:
        if not all(each is None or is_constant(each) for each in inputs):
            return self.emit(inputs, attributes)
        with tf.init_scope():
            return tf.nest.map_structure(_as_constant, self.call(inputs, attributes))

    def emit(self, inputs: Sequence[Any], attributes: dict[str, Any]) -> Any:
        return self.call(inputs, attributes)

    def call(self, inputs: Sequence[Any], attributes: dict[str, Any]) -> Any:
        arguments = []
        for i, value in enumerate(inputs):
            annotation = self._inputs[min(i, len(self._inputs) - 1)].annotation
            convert = getattr(annotation, "__metadata__", [values.tensor])[0]
            arguments.append(None if value is None else convert(value))
        return self.function(*arguments, **attributes)


class Elementwise(OperatorRule):
    """A rule in which each element of the result depends only on that of the broadcast inputs."""

    def emit(self, inputs: Sequence[Any], attributes: dict[str, Any]) -> Any:
        given = [each for each in inputs if each is not None]
        if len(given) == len(inputs) and any(map(is_partial, given)) and all(map(is_few, given)):
            shape = numpy.broadcast_shapes(*(tuple(each.shape) for each in given))
            columns = [values.elements(each) for each in given]
            rows = [[c[i % len(c)] for c in columns] for i in range(numpy.prod(shape, dtype=int))]
            return values.partial([self(row, attributes) for row in rows], shape)
        rank = max(len(each.shape) for each in given)
        # The largest input stays as it lies in memory, and the others follow it.
        lead = max(given, key=lambda x: (sum(n != 1 for n in x.shape), isinstance(x, Permuted)))
        if not isinstance(lead, Permuted) or len(lead.perm) < rank:
            return self.call(inputs, attributes)
        inputs = [None if each is None else _like(each, lead) for each in inputs]
        return Permuted(self.call(inputs, attributes), lead.perm)


class Moving(OperatorRule):
    """A rule that only rearranges the elements of its first input, which may thus be a shape."""

    def emit(self, inputs: Sequence[Any], attributes: dict[str, Any]) -> Any:
        data, *others = inputs
        if not is_partial(data) or not all(x is None or is_constant(x) for x in others):
            return self.call(inputs, attributes)
        places = self([numpy.arange(data.size).reshape(data.shape), *others], attributes)
        return values.partial([data.flat[i] for i in places.flat], places.shape)


RULES: dict[str, OperatorRule] = {}


def rule(*names: str, kind: type[OperatorRule] = OperatorRule) -> Callable[[Function], Function]:
    def register(function: Function) -> Function:
        RULES.update(dict.fromkeys(names, kind(function)))
        return function

    return register


elementwise = functools.partial(rule, kind=Elementwise)
moving = functools.partial(rule, kind=Moving)


def _as_constant(value: Any) -> numpy.ndarray:
    return numpy.asarray(value if is_constant(value) else values.tensor(value))


def _like(value: Any, lead: Permuted) -> Any:
    if not len(value.shape):
        return value
    if missing := len(lead.perm) - len(value.shape):
        value = values.reshaped(values.tensor(value), [1] * missing + values.dims(value))
    return values.permuted(value, values.inverse(lead.perm))
