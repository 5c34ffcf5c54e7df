"""Equinox modules. They can't change, so the kit gives the holder that a wrapper makes of each."""

import functools
import sys

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy
import pytest

from thinc_shims import register, wrap

from .jax_kit import COMPILES, SURVIVES_FORK, sigmoid, take, tanh, total, where  # noqa: F401

MARKERS = ("core",)
REST_IS_SLOW = True
LACKS = {"assigning attributes": "an Equinox module is immutable"}


def _key():
    return jax.random.key(numpy.random.randint(2**31))


def _held(module, **options):
    return wrap(module, **options).shims[0].module


class _Custom(eqx.Module):
    function: object = eqx.field(static=True)

    def __call__(self, *args, **kwargs):
        return self.function(sys.modules[__name__], self, *args, **kwargs)


@functools.cache
def _with_fields(*names):
    fields = {"__annotations__": dict.fromkeys(names, jax.Array), "__module__": __name__}
    return type("Custom", (_Custom,), fields)


def custom(function, dtype="float32", **weights):
    arrays = {k: jnp.array(x, jax.dtypes.canonicalize_dtype(dtype)) for k, x in weights.items()}
    return _held(_with_fields(*arrays)(function, **arrays), vmap=False)


def variable(module, name):
    pytest.skip("a weight is a value in a tree, which no other place can share")


def weight(module, name):
    return numpy.asarray(getattr(module.params, name)).astype("float64")


def assign(module, name, array):
    module.params = eqx.tree_at(lambda x: getattr(x, name), module.params, jnp.array(array))


def freeze(module, name):
    module.frozen.add(name)


def dense(pairs):
    stack = []
    for W, b in pairs:
        linear = eqx.nn.Linear(W.shape[1], W.shape[0], key=_key())
        stack += [eqx.tree_at(lambda x: (x.weight, x.bias), linear, (jnp.array(W), jnp.array(b)))]
        stack += [eqx.nn.Lambda(jax.nn.relu)]
    return eqx.nn.Sequential(stack[:-1])


class Module(eqx.Module):
    first: eqx.nn.Linear
    norm: eqx.nn.BatchNorm
    dropout: eqx.nn.Dropout
    last: eqx.nn.Linear
    squash: bool

    def __init__(self, width, rate, squash):
        self.first = eqx.nn.Linear(4, width, key=_key())
        self.norm = eqx.nn.BatchNorm(width, "rows", momentum=0.9, mode="batch")
        self.dropout = eqx.nn.Dropout(rate)
        self.last = eqx.nn.Linear(width, 3, key=_key())
        self.squash = squash

    def __call__(self, x, state, *, key):
        hidden, state = self.norm(self.first(x), state)
        hidden = self.dropout(hidden, key=key)
        return self.last(jnp.tanh(hidden) if self.squash else hidden), state


def Unregistered(width=6, rate=0.0, squash=False):
    return _held(eqx.nn.make_with_state(Module)(width, rate, squash))


Net = register("tests.equinox_net.v1")(Unregistered)


def lazy():
    return None


def statistics(net):
    return numpy.array(net.state.get(net.params.norm.batch_state_index)[0])


def hold_statistics(net):
    net.params = eqx.tree_at(lambda x: x.norm.inference, net.params, True)


def embedding(table):
    return _Table(jnp.array(table))


class _Table(eqx.Module):
    embedding: jax.Array

    def __call__(self, ids):
        return jnp.take(self.embedding, ids, axis=0)


class Recurrent(eqx.Module):
    attention: eqx.nn.MultiheadAttention
    last: eqx.nn.Linear

    def __init__(self, width=3):
        self.attention = eqx.nn.MultiheadAttention(2, 4, key=_key())
        self.last = eqx.nn.Linear(4, width, key=_key())

    def __call__(self, steps, mask):
        allowed = jnp.broadcast_to(mask, (len(steps), len(steps)))
        return jax.vmap(self.last)(steps + self.attention(steps, steps, steps, allowed))
