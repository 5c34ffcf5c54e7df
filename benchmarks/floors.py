"""The least that a step of the small model could take behind Thinc's interface.

Each floor makes, by hand, the calls that no wrapper can avoid: a forward pass that ends in NumPy,
a backward pass that starts and ends there, and for Keras the reading and assigning of the weights.
It checks nothing, and does no arithmetic for the optimizer.
"""

import functools
from typing import Any

import numpy

from .workloads import Step


def torch(module: Any, X: numpy.ndarray) -> Step:
    import torch

    weights = list(module.parameters())

    def step() -> None:
        inputs = torch.from_numpy(X.copy()).requires_grad_()
        Y = module(inputs)
        Y.backward(torch.from_numpy(Y.numpy(force=True) - 1))
        inputs.grad.numpy()
        for weight in weights:
            weight.grad = None

    return step


def paddle(layer: Any, X: numpy.ndarray) -> Step:
    import paddle

    weights = layer.parameters()

    def step() -> None:
        inputs = paddle.to_tensor(X, stop_gradient=False)
        Y = layer(inputs)
        Y.backward(paddle.to_tensor(Y.numpy() - 1))
        inputs.grad.numpy()
        for weight in weights:
            weight.clear_gradient(False)

    return step


def jax(model: Any, X: numpy.ndarray) -> Step:
    """Keep the weights in one NumPy array, so that no model shows them."""
    import jax
    from jax.flatten_util import ravel_pytree

    apply, (flat, unravel) = model[0], ravel_pytree(model[1])
    weights = numpy.array(flat)
    forward = jax.jit(lambda weights, X: jax.vjp(lambda w, x: apply(unravel(w), x), weights, X))
    backward = jax.jit(lambda pullback, dY: pullback(dY))

    def step() -> None:
        Y, pullback = forward(weights, X)
        for gradient in backward(pullback, numpy.asarray(Y) - 1):
            numpy.asarray(gradient)

    return step


def keras(model: Any, X: numpy.ndarray, jit_compile: bool = False) -> Step:
    import tensorflow as tf

    layers, variables = model.layers[1:], model.trainable_variables
    sizes = [int(numpy.prod(each.shape)) for each in variables]

    def flat(tensors: list) -> tf.Tensor:
        return tf.concat([tf.reshape(each, [-1]) for each in tensors], 0)

    def forward(X: tf.Tensor) -> list[tf.Tensor]:
        outputs = [X]
        for layer in layers:
            outputs.append(layer(outputs[-1]))
        return outputs

    def backward(dY: tf.Tensor, outputs: list[tf.Tensor]) -> Any:
        gradients = []
        for layer, X, Y in reversed(list(zip(layers, outputs, outputs[1:], strict=False))):
            dY = tf.raw_ops.ReluGrad(gradients=dY, features=Y)
            gradients += [tf.matmul(X, dY, transpose_a=True), tf.reduce_sum(dY, 0)]
            dY = tf.matmul(dY, layer.kernel, transpose_b=True)
        return dY, flat(gradients)

    def assign(weights: tf.Tensor) -> None:
        for variable, part in zip(variables, tf.split(weights, sizes), strict=True):
            variable.assign(tf.reshape(part, variable.shape))

    spec, traced = tf.TensorSpec(X.shape), functools.partial(tf.function, autograph=False)
    forward = traced(forward, jit_compile=jit_compile).get_concrete_function(spec)
    backward = traced(backward, jit_compile=jit_compile)
    backward = backward.get_concrete_function(spec, [spec] * (len(layers) + 1))
    read = traced(lambda: flat(variables)).get_concrete_function()
    assign = traced(assign).get_concrete_function(tf.TensorSpec([sum(sizes)]))

    def step() -> None:
        outputs = forward(tf.constant(X))
        for gradient in backward(tf.constant(outputs[-1].numpy() - 1), outputs):
            gradient.numpy()
        assign(tf.constant(read().numpy()))

    return step


def xla(model: Any, X: numpy.ndarray) -> Step:
    return keras(model, X, jit_compile=True)
