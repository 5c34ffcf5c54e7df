"""A training step beside the framework's own, and beside Thinc's torch wrapper."""

import argparse
import functools
import gc
from collections.abc import Callable
from typing import Any

import jax
import keras
import numpy
import optax
import paddle
import psutil
import tensorflow as tf
import thinc.api
import torch

import thinc_shims

from .timing import interleaved, milliseconds, ratio

# Layers, width, and calls in a round.
WORKLOADS = {"small": (4, 64, 200), "wide": (8, 1024, 10)}
BATCH_SIZE, RATE, DECAY = 32, 1e-4, 0.01

Step = Callable[[], Any]


def torch_model(depth: int, width: int) -> torch.nn.Module:
    pairs = [(torch.nn.Linear(width, width), torch.nn.ReLU()) for _ in range(depth)]
    return torch.nn.Sequential(*[layer for pair in pairs for layer in pair])


def keras_model(depth: int, width: int) -> keras.Model:
    layers = [keras.layers.Dense(width, "relu") for _ in range(depth)]
    return keras.Sequential([keras.Input((width,)), *layers])


def jax_model(depth: int, width: int) -> tuple[Callable, Any]:
    def apply(params: Any, X: jax.Array) -> jax.Array:
        for W, b in params:
            X = jax.nn.relu(X @ W + b)
        return X

    keys, draw = jax.random.split(jax.random.key(0), depth), jax.nn.initializers.glorot_uniform()
    return apply, [(draw(key, (width, width)), jax.numpy.zeros(width)) for key in keys]


def paddle_model(depth: int, width: int) -> paddle.nn.Layer:
    pairs = [(paddle.nn.Linear(width, width), paddle.nn.ReLU()) for _ in range(depth)]
    return paddle.nn.Sequential(*[layer for pair in pairs for layer in pair])


def thinc_step(model: thinc.api.Model, X: numpy.ndarray) -> Step:
    optimizer = thinc.api.Adam(RATE, L2=DECAY, use_averages=False)

    def step() -> None:
        Y, backprop = model.begin_update(X)
        backprop(Y - 1)
        model.finish_update(optimizer)

    return step


def torch_step(module: torch.nn.Module, X: numpy.ndarray) -> Step:
    weights = list(module.parameters())
    optimizer = torch.optim.AdamW(weights, RATE, weight_decay=DECAY, fused=True)

    def step() -> None:
        Y = module(torch.from_numpy(X).requires_grad_())
        Y.backward(Y.detach() - 1)
        torch.nn.utils.clip_grad_norm_(weights, 1.0, foreach=True)
        optimizer.step()
        optimizer.zero_grad()

    return step


def keras_step(model: keras.Model, X: numpy.ndarray) -> Step:
    optimizer = keras.optimizers.AdamW(RATE, weight_decay=DECAY, clipnorm=1.0)
    optimizer.build(model.trainable_variables)

    @tf.function
    def step(X: tf.Tensor) -> tf.Tensor:
        with tf.GradientTape() as tape:
            tape.watch(X)
            Y = model(X, training=True)
        dX, *gradients = tape.gradient(Y, [X, *model.trainable_variables], Y - 1)
        optimizer.apply(gradients, model.trainable_variables)
        return dX

    return lambda: step(tf.constant(X))


def jax_step(apply: Callable, params: Any, X: numpy.ndarray) -> Step:
    optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(RATE, weight_decay=DECAY))
    state = [params, optimizer.init(params)]

    @functools.partial(jax.jit, donate_argnums=(0, 1))
    def update(params: Any, moments: Any, X: jax.Array) -> Any:
        Y, pullback = jax.vjp(apply, params, X)
        gradients, dX = pullback(Y - 1)
        changes, moments = optimizer.update(gradients, moments, params)
        return optax.apply_updates(params, changes), moments, dX

    def step() -> None:
        *state[:], _ = jax.block_until_ready(update(*state, X))

    return step


def paddle_step(layer: paddle.nn.Layer, X: numpy.ndarray) -> Step:
    clip = paddle.nn.ClipGradByNorm(1.0)
    optimizer = paddle.optimizer.AdamW(
        RATE, parameters=layer.parameters(), weight_decay=DECAY, grad_clip=clip
    )

    def step() -> None:
        Y = layer(paddle.to_tensor(X, stop_gradient=False))
        Y.backward(Y.detach() - 1)
        optimizer.step()
        optimizer.clear_grad()

    return step


def memory_growth(step: Step, steps: int = 2000) -> float:
    """Megabytes by which the process grows over `steps`, after a warm-up."""
    sizes = []
    for count in (100, steps):
        for _ in range(count):
            step()
        gc.collect()
        sizes.append(psutil.Process().memory_info().rss)
    return (sizes[1] - sizes[0]) / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=11)
    parser.add_argument("--memory", choices=WORKLOADS, help="also run 2,000 steps of this one")
    args = parser.parse_args()
    thinc_shims.fix_random_seed(0)
    for name, (depth, width, calls) in WORKLOADS.items():
        X = numpy.random.normal(size=(BATCH_SIZE, width)).astype("float32")
        steps = {
            "torch": thinc_step(thinc_shims.wrap(torch_model(depth, width)), X),
            "torch native": torch_step(torch_model(depth, width), X),
            "Thinc": thinc_step(thinc.api.PyTorchWrapper(torch_model(depth, width)), X),
            "Keras": thinc_step(thinc_shims.wrap(keras_model(depth, width)), X),
            "Keras native": keras_step(keras_model(depth, width), X),
            "JAX": thinc_step(thinc_shims.JaxWrapper(*jax_model(depth, width)), X),
            "JAX native": jax_step(*jax_model(depth, width), X),
            "Paddle": thinc_step(thinc_shims.wrap(paddle_model(depth, width)), X),
            "Paddle native": paddle_step(paddle_model(depth, width), X),
        }
        times = interleaved(steps, args.rounds, calls)
        print(f"{name}: {depth} dense layers of width {width}, batch {BATCH_SIZE}")
        for ours in ("torch", "Keras", "JAX", "Paddle"):
            native = f"{ours} native"
            print(f"  {ours}: {milliseconds(times, ours)}, native {milliseconds(times, native)}")
            print(f"    ours over native: {ratio(times, ours, native)}")
            if name == args.memory:
                print(f"    memory over 2,000 steps: {memory_growth(steps[ours]):+.1f} MB")
        print(f"  Thinc's torch wrapper: {milliseconds(times, 'Thinc')}")
        print(f"    Thinc's over ours: {ratio(times, 'Thinc', 'torch')}")


if __name__ == "__main__":
    main()
