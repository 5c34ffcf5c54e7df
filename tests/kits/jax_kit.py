import sys

import jax
import jax.numpy as jnp
import numpy
from flax import nnx

from thinc_shims import register

SURVIVES_FORK = False
COMPILES = True

sigmoid, tanh, total = jax.nn.sigmoid, jnp.tanh, jnp.sum


def take(table, ids):
    return jnp.take(table, ids, axis=0)


def where(mask, X):
    return jnp.where(mask, X, 0.0)


def _rngs():
    return nnx.Rngs(numpy.random.randint(2**31))


class Custom(nnx.Module):
    def __init__(self, function, dtype="float32", **weights):
        self.function = function
        for name, value in weights.items():
            if not isinstance(value, nnx.Param):
                # Without jax_enable_x64, a float64 model is a float32 one.
                value = nnx.Param(jnp.array(value, jax.dtypes.canonicalize_dtype(dtype)))
            setattr(self, name, value)

    def __call__(self, *args, **kwargs):
        return self.function(sys.modules[__name__], _Values(self), *args, **kwargs)


class _Values:
    def __init__(self, model):
        self.model = model

    def __getattr__(self, name):
        return getattr(self.model, name)[...]


custom = Custom
variable = getattr


def weight(module, name):
    return numpy.asarray(getattr(module, name)[...]).astype("float64")


def assign(module, name, array):
    getattr(module, name)[...] = jnp.array(array)


def freeze(module, name):
    getattr(module, name).set_metadata(trainable=False)


def dense(pairs):
    stack = []
    for W, b in pairs:
        linear = nnx.Linear(W.shape[1], W.shape[0], rngs=nnx.Rngs(0))
        assign(linear, "kernel", W.T)
        assign(linear, "bias", b)
        stack += [linear, nnx.relu]
    return nnx.Sequential(*stack[:-1])


class Unregistered(nnx.Module):
    def __init__(self, width=6, rate=0.0, squash=False):
        rngs = _rngs()
        self.first = nnx.Linear(4, width, rngs=rngs)
        self.norm = nnx.BatchNorm(width, momentum=0.9, rngs=rngs)
        self.dropout = nnx.Dropout(rate, rngs=rngs if rate else None)
        self.last = nnx.Linear(width, 3, rngs=rngs)
        self.squash = squash

    def __call__(self, X):
        hidden = self.dropout(self.norm(self.first(X)))
        return self.last(jnp.tanh(hidden) if self.squash else hidden)


@register("tests.jax_net.v1")
class Net(Unregistered):
    pass


def lazy():
    return None


def statistics(net):
    return numpy.array(net.norm.mean[...])


def hold_statistics(net):
    net.norm.eval()


def embedding(table):
    module = nnx.Embed(*table.shape, rngs=nnx.Rngs(0))
    assign(module, "embedding", table)
    return module


class Recurrent(nnx.Module):
    def __init__(self, width=3):
        rngs = _rngs()
        self.both = nnx.Bidirectional(*(nnx.RNN(nnx.GRUCell(4, 5, rngs=rngs)) for _ in range(2)))
        self.last = nnx.Linear(10, width, rngs=rngs)

    def __call__(self, padded, mask):
        return self.last(self.both(padded, seq_lengths=mask.sum(axis=1)))
