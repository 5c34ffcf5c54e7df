"""A PyLayer's tensors say whether they need a gradient, as in the framework's own class."""

import numpy
import paddle
import pytest
import torch

from tests.reference import close, random
from thinc_shims import PyLayer

from .ops import Reverse
from .settings import ALL, OTHER_COMPILERS, slow_but, weights

X, W = random(3, 4), random(4, 2, seed=1)


def needs(tensor):
    return tensor.requires_grad if isinstance(tensor, torch.Tensor) else not tensor.stop_gradient


def recording(base, seen):
    class Op(base):
        @staticmethod
        def forward(ctx, x, w, ids):
            seen.append([needs(x), needs(w), needs(ids)])
            hidden = x @ w
            y, constant = hidden * 2, hidden * 3
            ctx.save_for_backward(x, w, ids, hidden, y)
            ctx.mark_non_differentiable(constant)
            return y, constant, ids + 1

        @staticmethod
        def backward(ctx, dy, _d_constant, _d_ids):
            saved = ctx.saved_tensors if base is torch.autograd.Function else ctx.saved_tensor()
            seen.append([needs(x) for x in saved])
            return None, 2 * saved[0].T @ dy, None

    return Op


@pytest.mark.parametrize(
    ("lib", "own"), [(torch, torch.autograd.Function), (paddle, paddle.autograd.PyLayer)]
)
def test_the_flags_are_the_frameworks_own(lib, own):
    def flags(base):
        x, w, ids = map(torch.tensor if lib is torch else paddle.to_tensor, (X, W, numpy.arange(2)))
        setattr(w, *(("requires_grad", True) if lib is torch else ("stop_gradient", False)))
        op = recording(base, seen := [])
        outputs = op.apply(x, w, ids)
        outputs[0].sum().backward()
        with lib.no_grad():
            outputs = (*outputs, *op.apply(x, w, ids))
        return seen, [needs(y) for y in (*outputs, *op.apply(x, w.detach(), ids))]

    (seen, outputs), (own_seen, _) = flags(PyLayer), flags(own)
    assert seen == own_seen
    assert outputs == [True, *[False] * 8]  # Paddle's own class flags the integers too.


class Skipping(PyLayer):
    @staticmethod
    def forward(ctx, x, w):
        ctx.save_for_backward(x, w)
        ctx.needs_x = needs(x)
        w *= 1  # A copy that needs a gradient can still be changed in place.
        return x @ w

    @staticmethod
    def backward(ctx, dy):
        x, w = ctx.saved_tensor()
        return dy @ w.T if ctx.needs_x else None, x.T @ dy if needs(w) else None


@pytest.mark.parametrize(
    "setting", slow_but(["torch", "paddle", "torch.compile", "to_static", "sot"], "torch", "paddle")
)
def test_skipping_what_is_not_needed_skips_nothing_else(setting):
    def function(x, w):
        return Skipping.apply(x, w)

    _, (dX, dW) = (ALL | OTHER_COMPILERS)[setting](function, X, W)
    close(dX, weights((3, 2)) @ W.T)
    close(dW, X.T @ weights((3, 2)))


def test_the_flags_hold_under_torch_func_grad():
    found = torch.func.grad(lambda x: Skipping.apply(x, torch.tensor(W)).sum())(torch.tensor(X))
    close(found.numpy(), numpy.ones((3, 2)) @ W.T)


def test_a_parameter_can_be_passed_in_inference_mode():
    w = torch.tensor(W, requires_grad=True)
    with torch.inference_mode():
        close(Skipping.apply(torch.tensor(X), w).numpy(), X @ W)


class Nesting(PyLayer):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return Reverse.apply(x, 1.0) * x

    @staticmethod
    def backward(ctx, dy):
        (x,) = ctx.saved_tensor()
        return 2 * Reverse.apply(x, 1.0) * dy


@pytest.mark.parametrize("setting", slow_but(["paddle", "torch.compile", "to_static"], "paddle"))
def test_flagged_tensors_can_go_through_another_pylayer(setting):
    def function(x):
        return Nesting.apply(x)

    close(ALL[setting](function, X)[1][0], 2 * X * weights(X.shape))


class Twice(PyLayer):
    @staticmethod
    def forward(ctx, a, b):
        y = a * 2 + b
        return y, y, a

    @staticmethod
    def backward(ctx, first, second, d_a):
        return 2 * (first + second) + d_a, first + second


@pytest.mark.parametrize("setting", slow_but(ALL, "torch", "tensorflow", "jax", "paddle"))
def test_the_gradients_of_what_comes_twice_are_added(setting):
    def function(x):
        first, second, same = Twice.apply(x, x)
        return first + 5 * second + 7 * same

    _, (dX,) = ALL[setting](function, X)
    close(dX, 25 * weights(X.shape))


def test_a_second_backward_in_paddle_is_an_error_and_no_crash():
    x = paddle.to_tensor(X, stop_gradient=False)
    loss = Twice.apply(x, x)[0].sum()
    loss.backward(retain_graph=True)
    with pytest.raises(Exception, match="twice through"):
        loss.backward()
