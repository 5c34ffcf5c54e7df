"""Independent references: float64 NumPy, finite differences and Thinc's native layers."""

import itertools
import subprocess
import sys
import textwrap
from pathlib import Path
from types import SimpleNamespace

import numpy
from thinc.api import Linear, Model, Relu, Shim, chain, noop

tanh, total = numpy.tanh, numpy.sum


def sigmoid(X):
    return 1 / (1 + numpy.exp(-X))


def take(table, ids):
    return table[ids]


def where(mask, X):
    return numpy.where(mask, X, 0.0)


def evaluate(function, weights, *args, **kwargs):
    """What a kit's `custom(function, **weights)` should give."""
    return function(sys.modules[__name__], SimpleNamespace(**weights), *args, **kwargs)


def slope(loss, array):
    """The gradient of `loss(array)` by central differences."""
    array = numpy.array(array, "float64")
    result = numpy.zeros_like(array)
    for index in numpy.ndindex(array.shape):
        step = numpy.zeros_like(array)
        step[index] = 1e-6
        result[index] = (loss(array + step) - loss(array - step)) / 2e-6
    return result


def random(*shape, seed=0):
    return numpy.asarray(numpy.random.default_rng([seed, *shape]).normal(size=shape), "float32")


def layer_weights(*widths, seed=0):
    pairs = itertools.pairwise(widths)
    return [(random(nO, nI, seed=seed) / nI**0.5, random(nO, seed=seed) / 10) for nI, nO in pairs]


def native(pairs):
    """A kit's `dense(pairs)` in Thinc's own layers."""
    stack = []
    for index, (W, b) in enumerate(pairs, 1):
        layer = (Linear if index == len(pairs) else Relu)(*W.shape).initialize()
        layer.set_param("W", W.copy())
        layer.set_param("b", b.copy())
        stack.append(layer)
    return chain(*stack) if len(stack) > 1 else stack[0]


def train(model, optimizer, steps=1, X=None):
    for step in range(steps):
        Y, backprop = model.begin_update(random(8, 4, seed=step) if X is None else X)
        backprop(Y - 1)
        model.finish_update(optimizer)
        if hasattr(optimizer, "step_schedules"):
            optimizer.step_schedules()
    return model


def close(actual, expected, tolerance=1e-4):
    assert numpy.shape(actual) == numpy.shape(expected)
    numpy.testing.assert_allclose(actual, expected, atol=tolerance, rtol=tolerance, equal_nan=False)


def same(first, second):
    """Whether two dicts of arrays are equal bit for bit."""
    return first.keys() == second.keys() and all((first[k] == second[k]).all() for k in first)


# Collecting a framework's objects, while it is imported and at exit, takes a third of a short run.
FEWER_COLLECTIONS = "import atexit, gc; gc.set_threshold(50_000); atexit.register(gc.freeze)\n"


def in_new_process(code, *args, env=None):
    result = subprocess.run(
        [sys.executable, "-c", FEWER_COLLECTIONS + textwrap.dedent(code), *map(str, args)],
        cwd=Path(__file__).parents[1],
        env=env,
        capture_output=True,
        text=True,
        timeout=400,
    )
    assert result.returncode == 0, result.stdout[-4000:] + result.stderr[-4000:]
    return result.stdout


class OtherShim(Shim):
    def to_bytes(self):
        return self._model

    def from_bytes(self, data):
        self._model = data


def opaque(state=b""):
    """A layer whose shim hides its weights."""
    return Model("other", noop()._func, shims=[OtherShim(state)])
