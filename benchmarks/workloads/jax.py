import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy
import optax
from flax import linen

import thinc_shims

from . import DECAY, HEADS, RATE, Step, Workload

Pure = tuple[Callable, Any]


class Net(linen.Module):
    workload: Workload

    @linen.compact
    def __call__(self, X: jax.Array) -> jax.Array:
        kind, width = self.workload.kind, self.workload.width
        for _ in range(self.workload.depth):
            if kind == "dense":
                X = linen.relu(linen.Dense(width)(X))
            elif kind == "lstm":
                X = linen.Bidirectional(*[linen.RNN(linen.OptimizedLSTMCell(width)) for _ in "fb"])(
                    X
                )
            else:
                X = linen.LayerNorm()(X + linen.MultiHeadDotProductAttention(HEADS)(X))
                X = linen.LayerNorm()(X + linen.Dense(width)(linen.relu(linen.Dense(4 * width)(X))))
        return X


def model(workload: Workload) -> Pure:
    net = Net(workload)
    return net.apply, jax.jit(net.init)(jax.random.key(0), numpy.zeros(workload.shape, "f"))


def wrapped(model: Pure) -> Any:
    return thinc_shims.JaxWrapper(*model)


def _given(X: Any) -> Any:
    return X if isinstance(X, numpy.ndarray) else jax.dlpack.from_dlpack(X)


def native_step(model: Pure, X: Any) -> Step:
    apply, params = model
    optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(RATE, weight_decay=DECAY))
    state, given = [params, optimizer.init(params)], _given(X)

    @functools.partial(jax.jit, donate_argnums=(0, 1))
    def update(params: Any, moments: Any, X: jax.Array) -> Any:
        Y, pullback = jax.vjp(apply, params, X)
        gradients, dX = pullback(Y - 1)
        changes, moments = optimizer.update(gradients, moments, params)
        return optax.apply_updates(params, changes), moments, dX

    def step() -> None:
        *state[:], _ = jax.block_until_ready(update(*state, given))

    return step


def native_predict(model: Pure, X: Any) -> Step:
    call, given = jax.jit(model[0]), _given(X)
    finish = numpy.asarray if isinstance(X, numpy.ndarray) else jax.block_until_ready
    return lambda: finish(call(model[1], given))
