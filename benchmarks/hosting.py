"""A forward and backward pass inside each host, beside the same model's at home."""

import argparse
import ctypes
import importlib
import platform
import statistics
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy
import paddle
import tensorflow as tf
import torch

from thinc_shims import as_jax, as_keras, as_paddle, as_torch, fix_random_seed

from .timing import Times, milliseconds, ratio
from .workloads import WORKLOADS


class Contender(NamedTuple):
    run: Callable[[], Any]
    """Computes the gradients of the input and of all weights."""
    update: Callable[[], Any]
    """Rewrites the weights as an optimizer would, so that no pass finds the last one's again."""


def in_torch(module: Any, X: numpy.ndarray) -> Contender:
    def run() -> None:
        module.zero_grad()
        Y = module(torch.from_numpy(X).requires_grad_())
        Y.backward(Y.detach() - 1)

    return Contender(run, lambda: [x.data.neg_() for x in module.parameters()])


def in_paddle(layer: Any, X: numpy.ndarray) -> Contender:
    def run() -> None:
        layer.clear_gradients(False)
        Y = layer(paddle.to_tensor(X, stop_gradient=False))
        Y.backward(Y.detach() - 1)

    return Contender(run, lambda: [x.detach().scale_(-1.0) for x in layer.parameters()])


def in_keras(layer: Any, X: numpy.ndarray, compiled: bool = True) -> Contender:
    def run(X: tf.Tensor) -> Any:
        with tf.GradientTape() as tape:
            tape.watch(X)
            Y = layer(X, training=True)
        return tape.gradient(Y, [X, *layer.trainable_variables], Y - 1)

    staged = tf.function(run, autograph=False) if compiled else run
    variables = [x.value for x in layer.trainable_variables]
    return Contender(lambda: staged(tf.constant(X)), lambda: [x.assign(-x) for x in variables])


def in_jax(apply: Callable, params: Any, X: numpy.ndarray, compiled: bool = True) -> Contender:
    def run(params: Any, X: jax.Array) -> Any:
        Y, pullback = jax.vjp(apply, params, X)
        return pullback(Y - 1)

    def update() -> None:
        nonlocal params
        params = jax.block_until_ready(jax.tree.map(jax.numpy.negative, params))

    staged = jax.jit(run) if compiled else run
    return Contender(lambda: jax.block_until_ready(staged(params, jax.device_put(X))), update)


def hosted_in_jax(model: Any, X: numpy.ndarray, compiled: bool) -> Contender:
    hosted = as_jax(model)
    return in_jax(lambda p, x: hosted.apply(p, x, training=True), hosted.params, X, compiled)


AT_HOME: dict[str, Callable[[Any, numpy.ndarray], Contender]] = {
    "torch": in_torch,
    "keras": in_keras,
    "jax": lambda model, X: in_jax(*model, X),
    "paddle": in_paddle,
}
HOSTS: dict[str, Callable[[Any, numpy.ndarray], Contender]] = {
    "torch": lambda model, X: in_torch(as_torch(model), X),
    "paddle": lambda model, X: in_paddle(as_paddle(model), X),
    "keras": lambda model, X: in_keras(as_keras(model), X, compiled=False),
    "tf.function": lambda model, X: in_keras(as_keras(model), X),
    "jax": lambda model, X: hosted_in_jax(model, X, compiled=False),
    "jax.jit": lambda model, X: hosted_in_jax(model, X, compiled=True),
}


def measure(contenders: dict[str, Contender], rounds: int, calls: int) -> Times:
    """As `timing.interleaved`, with an update before each call that is not timed."""
    times: Times = {name: [] for name in contenders}
    for number in range(-1, rounds):
        for name, (run, update) in contenders.items():
            taken = []
            for _ in range(1 + calls):  # The first lets the last contender's threads fall asleep.
                update()
                start = time.perf_counter()
                run()
                taken.append(time.perf_counter() - start)
            if number >= 0:
                times[name].append(statistics.median(taken[1:]))
    return times


def keep_freed_memory() -> None:
    """By chance of layout, glibc makes some contenders fault in their gradients at every pass."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold = -1, -3
        ctypes.CDLL(None).mallopt(trim_threshold, 2**31 - 1)
        ctypes.CDLL(None).mallopt(mmap_threshold, 2**25)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--calls", type=int, default=3)
    parser.add_argument("--workload", choices=WORKLOADS, default="wide")
    parser.add_argument("--guests", nargs="+", choices=AT_HOME, default=list(AT_HOME))
    parser.add_argument("--hosts", nargs="+", choices=HOSTS, default=list(HOSTS))
    args = parser.parse_args()
    fix_random_seed(0)
    keep_freed_memory()
    workload = WORKLOADS[args.workload]
    X = numpy.random.normal(size=workload.shape).astype("float32")
    for guest in args.guests:
        kit = importlib.import_module(f".workloads.{guest}", __package__)
        contenders = {"home": AT_HOME[guest](kit.model(workload), X)}
        for host in args.hosts:
            contenders[host] = HOSTS[host](kit.wrapped(kit.model(workload)).initialize(X), X)
        times = measure(contenders, args.rounds, args.calls)
        print(f"{guest} at home: {milliseconds(times, 'home')}")
        for host in args.hosts:
            print(
                f"  in {host}: {milliseconds(times, host)}, {ratio(times, host, 'home')}",
                flush=True,
            )


if __name__ == "__main__":
    main()
