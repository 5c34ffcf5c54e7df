"""A backend from outside the package, written from docs/backends.md with public names only."""

import dataclasses
import sys

import ml_dtypes  # noqa: F401  It teaches NumPy the name "bfloat16".
import numpy
import pytest

import thinc_shims

from . import toy_framework as toy
from .toy_framework import BatchNorm, Dense, Dropout, Module, Tensor, Variable

SURVIVES_FORK = True
COMPILES = False


class OffLimits:
    """A member of the backend's own, which fails the test when it is read or set."""

    def __set_name__(self, owner, name):
        self.name = name

    def __get__(self, obj, owner=None):
        # This is no Exception, so the package can't catch it by accident.
        pytest.fail(f"The package read the backend's own {self.name!r}.")

    def __set__(self, obj, value):
        pytest.fail(f"The package set the backend's own {self.name!r}.")


# The core or the built-in backends use these names, or once did. The contract has none of them.
OWN_NAMES = """
    call streams contents device apply tensor_of value_of forget_graphs _plain _current _span _pool
    _copies _read_all _write_all _held_tensor _gradient_span _loss_weight _scales_loss
    _has_chosen_device vjp framework backend span read_all write_all constraint options has_option
    backward_request scales_loss held_tensor gradient_span scale_held_gradients copies_inputs
    has_chosen_device evaluating_layers get_traced_rng set_traced_rng rng_warning infer record
"""
OwnMembers = type("OwnMembers", (), {name: OffLimits() for name in OWN_NAMES.split()})


def tensors_in(obj):
    if isinstance(obj, Tensor):
        return [obj]
    if dataclasses.is_dataclass(obj):
        obj = vars(obj)
    if isinstance(obj, dict):
        obj = list(obj.values())
    return [x for item in obj for x in tensors_in(item)] if isinstance(obj, list | tuple) else []


@thinc_shims.registry.backends.register("tapegrad")
class TapegradBackend(OwnMembers, thinc_shims.Backend):
    name = "tapegrad"

    def mixed_precision(self):
        """Stand for a method that has the name of an option of `wrap`, and is none."""
        pytest.fail("The package called the backend's own 'mixed_precision'.")

    @classmethod
    def accepts(cls, module):
        return isinstance(module, Module)

    def is_tensor(self, obj):
        return isinstance(obj, Tensor)

    def to_tensor(self, array):
        return Tensor(array)

    def to_array(self, tensor):
        return tensor.value

    def variables(self):
        return [(path, x, x.kind) for path, x in self.module.walk(Variable)]

    def read(self, handle):
        return handle.value

    def write(self, handle, array):
        handle.value = array

    def run(self, inputs, training):
        for _, layer in self.module.walk(Module):
            layer.training = training
        return self.module(*inputs.args, **inputs.kwargs)

    def predict(self, inputs):
        return self.run(inputs, False)

    def forward(self, inputs, training=True):
        def pullback(outputs, gradients):
            found = toy.backward(outputs, gradients)
            weights = [x for x in found if isinstance(x, Variable) and x.kind == "trainable"]
            d_inputs = [found.get(x) for x in tensors_in([inputs.args, inputs.kwargs])]
            return d_inputs, [(x, found[x]) for x in weights]

        return self.run(inputs, training), pullback

    def set_dropout(self, rate):
        for _, layer in self.module.walk(Dropout):
            layer.rate = rate

    @classmethod
    def seed(cls, seed):
        toy.Random.generator = numpy.random.default_rng(seed)

    def reseed(self, generator):
        for _, layer in self.module.walk(Dropout):
            layer.reseed(generator)

    def is_lazy(self):
        return any(layer.W is None for _, layer in self.module.walk(Dense))

    def allocate(self, saved):
        for path, layer in self.module.walk(Dense):
            if layer.W is None and f"{path}.W" in saved:
                layer.build(saved[f"{path}.W"].shape[0])


tanh, total, where = toy.tanh, toy.total, toy.where


def sigmoid(X):
    return tanh(X * 0.5) * 0.5 + 0.5


def take(table, ids):
    return table[ids]


class Custom(Module):
    def __init__(self, function, dtype="float32", **weights):
        self.function = function
        for name, value in weights.items():
            is_tied = isinstance(value, Variable)
            setattr(self, name, value if is_tied else Variable(numpy.array(value, dtype)))

    def __call__(self, *args, **kwargs):
        return self.function(sys.modules[__name__], self, *args, **kwargs)


custom = Custom
variable = getattr


def weight(module, name):
    return getattr(module, name).value.astype("float64")


def assign(module, name, array):
    getattr(module, name).value = array.copy()


def freeze(module, name):
    getattr(module, name).kind = "frozen"


class Stack(Module):
    def __init__(self, pairs):
        for index, (W, b) in enumerate(pairs):
            layer = Dense(*W.shape)
            layer.W.value, layer.b.value = W.T.copy(), b.copy()
            setattr(self, str(index), layer)

    def __call__(self, X):
        for index, (_, layer) in enumerate(self.walk(Dense)):
            X = layer(where(X.value > 0, X) if index else X)
        return X


dense = Stack


class Unregistered(Module):
    def __init__(self, width=6, rate=0.0, squash=False, nI=4):
        self.first, self.norm = Dense(width, nI), BatchNorm(width)
        self.dropout, self.last, self.squash = Dropout(rate), Dense(3, width), squash

    def __call__(self, X):
        hidden = self.dropout(self.norm(self.first(X)))
        return self.last(tanh(hidden) if self.squash else hidden)


@thinc_shims.register("tests.toy_net.v1")
class Net(Unregistered):
    pass


def lazy():
    return Unregistered(nI=None)


def statistics(net):
    return net.norm.mean.value.copy()


def hold_statistics(net):
    net.norm.is_held = True


def _look_up(F, w, ids):
    return w.table[ids]


def embedding(table):
    return Custom(_look_up, table=table)


class Recurrent(Module):
    def __init__(self, width=3):
        self.query, self.last = Dense(4, 4), Dense(width, 4)

    def __call__(self, padded, mask):
        attention = where(mask[:, None, :], sigmoid(self.query(padded) @ toy.transposed(padded)))
        return self.last(attention @ padded)
