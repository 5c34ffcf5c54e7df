"""Haiku's transformed functions. The kit gives the holder that a wrapper makes of each."""

import functools
import sys
from types import SimpleNamespace

import haiku as hk
import jax
import jax.numpy as jnp
import numpy
import pytest

from thinc_shims import register, wrap

from .jax_kit import COMPILES, SURVIVES_FORK, sigmoid, take, tanh, total, where  # noqa: F401

MARKERS = ("core",)
REST_IS_SLOW = True
LACKS = {
    "assigning attributes": "a transformed function has no layers that outlive a call",
    "dropout rate": "hk.dropout keeps no rate that could be set",
    "stopping statistics": "the mode of a BatchNorm is an argument in the model's code",
}


def _held(transformed, *inputs):
    """Wrap the functions, and build them on any inputs."""
    model = wrap(transformed)
    if inputs:
        model.predict(inputs)
    return model.shims[0].module


def _forward(function, shapes, *args, **kwargs):
    weights = {name: hk.get_parameter(name, shape) for name, shape in shapes.items()}
    return function(sys.modules[__name__], SimpleNamespace(**weights), *args, **kwargs)


def _apply(function, params, rng, *args, **kwargs):
    """Run `function` under Haiku, with params that the suite knows by their bare names."""
    shapes = {name: value.shape for name, value in params.items()}
    transformed = hk.transform(functools.partial(_forward, function, shapes))
    return transformed.apply({"~": params}, rng, *args, **kwargs)


def custom(function, dtype="float32", **weights):
    module = _held(hk.Transformed(None, functools.partial(_apply, function)))
    dtype = jax.dtypes.canonicalize_dtype(dtype)
    module.params = {name: jnp.array(value, dtype) for name, value in weights.items()}
    return module


def variable(module, name):
    pytest.skip("a weight is a value in a tree, which no other place can share")


def weight(module, name):
    return numpy.asarray(module.params[name]).astype("float64")


def assign(module, name, array):
    module.params[name] = jnp.array(array)


def freeze(module, name):
    module.frozen.add(name)


def dense(pairs):
    widths = [len(b) for _, b in pairs]
    module = _held(hk.without_apply_rng(hk.transform(lambda X: hk.nets.MLP(widths)(X))))
    module.params = {f"mlp/~/linear_{i}": {"w": W.T, "b": b} for i, (W, b) in enumerate(pairs)}
    return module


def _net(width, rate, squash):
    def forward(X, is_training):
        hidden = hk.Linear(width, name="first")(X)
        hidden = hk.BatchNorm(True, True, 0.9, name="norm")(hidden, is_training)
        hidden = hk.dropout(hk.next_rng_key(), rate, hidden) if is_training else hidden
        return hk.Linear(3, name="last")(jnp.tanh(hidden) if squash else hidden)

    return hk.transform_with_state(forward)


def Unregistered(width=6, rate=0.0, squash=False):
    return _held(_net(width, rate, squash), numpy.ones((2, 4), "float32"))


Net = register("tests.haiku_net.v1")(Unregistered)


def lazy():
    return _held(_net(6, 0.0, False))


def statistics(net):
    return numpy.array(net.state["norm/~/mean_ema"]["average"])


def embedding(table):
    module = _held(hk.transform(lambda ids: hk.Embed(*table.shape, name="table")(ids)))
    module.params = {"table": {"embeddings": table}}
    return module


def Recurrent(width=3):
    def forward(padded, mask):
        attention = hk.MultiHeadAttention(2, 2, w_init=hk.initializers.VarianceScaling())
        return hk.Linear(width)(padded + attention(padded, padded, padded, mask[:, None, None]))

    return _held(hk.transform(forward), numpy.ones((2, 3, 4), "float32"), numpy.ones((2, 3), bool))
