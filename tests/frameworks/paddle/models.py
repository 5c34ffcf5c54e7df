"""Layers for the tests. They stand at module level so that pickle finds them."""

import numpy
import paddle
from paddle import nn

from tests.reference import close
from thinc_shims import gradients


class Cube(paddle.autograd.PyLayer):
    """Its backward is deliberately not the derivative, which shows that it ran."""

    @staticmethod
    def forward(ctx, X, scale):
        ctx.save_for_backward(X, scale)
        return X**3 * scale

    @staticmethod
    def backward(ctx, dY):
        X, scale = ctx.saved_tensor()
        return dY * scale * 7, (dY * X).sum(axis=0)


class Cubed(nn.Layer):
    def __init__(self):
        super().__init__()
        self.first = nn.Linear(4, 3)
        self.scale = self.create_parameter([3])

    def forward(self, X):
        return Cube.apply(self.first(X), self.scale)


class Decorated(nn.Layer):
    def __init__(self):
        super().__init__()
        self.first = nn.Linear(4, 3)

    @paddle.jit.to_static(full_graph=True)
    def forward(self, X):
        return paddle.tanh(self.first(X))


class First(nn.Layer):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, X):
        return self.inner(X)[0]


def at_home(layer, X, dY):
    """Y, dX and the weights' gradients, by Paddle alone."""
    X = paddle.to_tensor(X, stop_gradient=False)
    Y = layer(X)
    Y.backward(paddle.to_tensor(dY))
    found = {path: x.grad.numpy() for path, x in layer.named_parameters() if x.grad is not None}
    for parameter in layer.parameters():
        parameter.clear_gradient(False)
    return Y.numpy(), X.grad.numpy(), found


def check(model, X, dY, expected):
    Y, backprop = model.begin_update(X)
    close(Y, expected[0])
    check_backprop(model, backprop, dY, expected)


def check_backprop(model, backprop, dY, expected):
    before = gradients(model)
    close(backprop(dY), expected[1])
    for path, total in gradients(model).items():
        close(total - before[path], expected[2].get(path, numpy.zeros_like(total)))
