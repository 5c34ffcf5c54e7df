"""Errors that programs catch and go on from keep their own type."""

import jax.numpy as jnp
import numpy
import paddle
import pytest
import tensorflow as tf
import torch
from torch.utils.checkpoint import checkpoint

from tests import kits
from tests.conformance.models import W, X
from tests.reference import close
from thinc_shims import JaxWrapper, ShimError, as_torch, signature, wrap

HUGE = (2**24, 2**24)


def huge(name, allocate):
    return lambda: wrap(kits.load(name).custom(lambda F, w, X: allocate(X @ w.W), W=W))


OUT_OF_MEMORY = {
    "torch": huge("torch", lambda Y: torch.empty(HUGE)),
    "paddle": huge("paddle", lambda Y: paddle.empty(HUGE)),
    "tensorflow": huge("tf_module", lambda Y: tf.fill(HUGE, Y[0, 0])),
    "keras": huge("keras", lambda Y: tf.fill(HUGE, Y[0, 0])),
    "jax": lambda: JaxWrapper(lambda w, X: jnp.broadcast_to((X @ w).sum(), HUGE), W),
    "numpy": huge("toy", lambda Y: numpy.empty(HUGE)),
}
CALLS = {
    "predict": lambda model: model.predict(X),
    "begin_update": lambda model: model.begin_update(X),
    "empty_batch": lambda model: model.predict(X[:0]),
    "signature": lambda model: signature(model, X),
}


# TensorFlow's allocator waits ten seconds for memory before each failure.
SLOW = {"tensorflow": pytest.mark.slow, "keras": pytest.mark.slow}


@pytest.mark.parametrize("name", [pytest.param(x, marks=SLOW.get(x, ())) for x in OUT_OF_MEMORY])
def test_running_out_of_memory_is_not_blamed_on_the_input(name):
    model = OUT_OF_MEMORY[name]()
    for call, run in CALLS.items():
        with pytest.raises(Exception, match=r"(?i)memory|allocat") as caught:
            run(model)
        assert not isinstance(caught.value, ShimError), call


def test_torch_can_stop_a_recomputation_inside_a_wrapped_model():
    inner = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Tanh(), torch.nn.Linear(4, 3))
    hosted, gradients = as_torch(wrap(inner)), []
    for run in (hosted, lambda given: checkpoint(hosted, given, use_reentrant=False)):
        given = torch.tensor(X, requires_grad=True)
        run(given).square().sum().backward()
        gradients.append(given.grad.numpy())
    close(*gradients)
