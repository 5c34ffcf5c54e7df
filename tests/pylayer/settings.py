"""Each setting runs a function of arrays, and differentiates it with the framework's own means.

`run(function, *arrays)` gives the outputs, and each float array's gradient of the first output's
sum, weighted by `weights`.
"""

import functools

import numpy
import pytest

from tests.reference import random


def weights(shape):
    return random(*shape, seed=7)


def is_float(array):
    return array.dtype.kind == "f"


def as_tuple(outputs):
    return outputs if isinstance(outputs, tuple) else (outputs,)


def slow_but(names, *quick):
    return [pytest.param(x, marks=() if x in quick else pytest.mark.slow) for x in names]


def on_torch(function, *arrays, **compiler):
    import torch

    inputs = [torch.tensor(x, requires_grad=is_float(x)) for x in arrays]
    if compiler:
        torch.compiler.reset()
        function = torch.compile(function, fullgraph=True, **compiler)
    outputs = as_tuple(function(*inputs))
    outputs[0].backward(torch.tensor(weights(outputs[0].shape)))
    gradients = [
        torch.zeros_like(x) if x.grad is None else x.grad for x in inputs if x.requires_grad
    ]
    return [y.detach().numpy() for y in outputs], [dx.numpy() for dx in gradients]


def on_tensorflow(function, *arrays, **compiler):
    import tensorflow as tf

    inputs = [tf.constant(x) for x in arrays]
    floats = [x for x in inputs if x.dtype.is_floating]
    if compiler:
        specs = [tf.TensorSpec([None] * x.ndim, x.dtype) for x in arrays]
        function = tf.function(function, input_signature=specs, **compiler)
    with tf.GradientTape() as tape:
        tape.watch(floats)
        outputs = as_tuple(function(*inputs))
    gradients = tape.gradient(outputs[0], floats, tf.constant(weights(outputs[0].shape)), "zero")
    return [y.numpy() for y in outputs], [tf.convert_to_tensor(dx).numpy() for dx in gradients]


def on_jax(function, *arrays, jit=False):
    import jax

    function = jax.jit(function) if jit else function

    def loss(*inputs):
        outputs = as_tuple(function(*inputs))
        return (outputs[0] * weights(outputs[0].shape)).sum(), outputs

    floats = tuple(index for index, x in enumerate(arrays) if is_float(x))
    gradients, outputs = jax.grad(loss, floats, has_aux=True)(*map(jax.numpy.asarray, arrays))
    return list(map(numpy.asarray, outputs)), list(map(numpy.asarray, gradients))


def on_paddle(function, *arrays, full_graph=None):
    import paddle

    inputs = [paddle.to_tensor(x, stop_gradient=not is_float(x)) for x in arrays]
    if full_graph:
        specs = [
            paddle.static.InputSpec([None, *x.shape[1:]], x.dtype, stop_gradient=not is_float(x))
            for x in arrays
        ]
        function = paddle.jit.to_static(function, specs, full_graph=True, backend=None)
    elif full_graph is not None:
        function = paddle.jit.to_static(function, full_graph=False, backend=None)
    outputs = as_tuple(function(*inputs))
    (outputs[0] * paddle.to_tensor(weights(outputs[0].shape))).sum().backward()
    floats = [x for x in inputs if not x.stop_gradient]
    gradients = [paddle.zeros_like(x) if x.grad is None else x.grad for x in floats]
    return [y.numpy() for y in outputs], [dx.numpy() for dx in gradients]


EAGER = {"torch": on_torch, "tensorflow": on_tensorflow, "jax": on_jax, "paddle": on_paddle}
COMPILED = {
    "torch.compile": functools.partial(on_torch, backend="aot_eager"),
    "tf.function": functools.partial(on_tensorflow, jit_compile=False),
    "jax.jit": functools.partial(on_jax, jit=True),
    "to_static": functools.partial(on_paddle, full_graph=True),
}
OTHER_COMPILERS = {
    "dynamic": functools.partial(on_torch, backend="aot_eager", dynamic=True),
    "inductor": functools.partial(on_torch, backend="inductor"),
    "xla": functools.partial(on_tensorflow, jit_compile=True),
    "sot": functools.partial(on_paddle, full_graph=False),
}
ALL = EAGER | COMPILED
