"""What ends a trace in JAX or TensorFlow comes out as itself, and leaves no trace behind."""

import gc
import itertools
import signal
import weakref

import jax
import keras
import pytest
import tensorflow as tf
from flax import linen, nnx

import thinc_shims as ts
from tests.reference import close, random

X = random(2, 3, 4)

pytestmark = pytest.mark.filterwarnings("error:.*can't be traced")


def instance(base, method, function):
    return type("Own", (base,), {method: lambda self, x: function(x)})


MODELS = {
    "function": lambda f: ts.JaxWrapper(lambda _, x: f(x), {}),
    "nnx": lambda f: ts.wrap(instance(nnx.Module, "__call__", f)()),
    "linen": lambda f: ts.wrap(instance(linen.Module, "__call__", f)().bind({"params": {}})),
    "tf.Module": lambda f: ts.wrap(instance(tf.Module, "__call__", f)()),
    "keras": lambda f: ts.wrap(instance(keras.Layer, "call", f)()),
}


def fail_each_call_in_turn(name, fail, kind):
    """Fail the first call of the model's code in a training pass, then the second, and so on."""
    for position in itertools.count():
        calls, is_armed, reached = itertools.count(), [], []

        def double(x, calls=calls, is_armed=is_armed, position=position, reached=reached):
            if is_armed and next(calls) == position:
                fail()
                reached.append("the line after")
            return 2 * x

        model = MODELS[name](double)
        model.predict(X[0, 0])
        is_armed.append(True)
        try:
            model.begin_update(X)
        except kind:
            assert not reached
        else:
            assert 0 < next(calls) == position
            return
        Y, backprop = model.begin_update(X)
        close(backprop(Y), 4 * X)
        assert tf.executing_eagerly()


@pytest.mark.parametrize("name", MODELS)
def test_ctrl_c_ends_the_models_own_code_at_once(name):
    fail_each_call_in_turn(name, lambda: signal.raise_signal(signal.SIGINT), KeyboardInterrupt)


@pytest.mark.parametrize(
    "name, error",
    [
        ("function", jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: no room for 8 bytes")),
        ("nnx", MemoryError()),
        ("keras", tf.errors.ResourceExhaustedError(None, None, "OOM when allocating tensor")),
        ("tf.Module", tf.errors.OutOfRangeError(None, None, "End of sequence")),
        ("tf.Module", tf.errors.CancelledError(None, None, "cancelled")),
        ("tf.Module", tf.errors.AbortedError(None, None, "aborted")),
    ],
)
def test_no_memory_and_control_flow_are_no_reasons_to_run_eagerly(name, error):
    def fail():
        raise error

    fail_each_call_in_turn(name, fail, type(error))


def test_a_shape_that_onednn_refuses_is_bad_input():
    def convolve(x):
        raise tf.errors.AbortedError(None, None, "Operation received an exception:Status: 2")

    with pytest.raises(ts.ShimError, match="Check that it takes these shapes"):
        MODELS["tf.Module"](convolve).predict(X)


@pytest.mark.parametrize("name", ["tf.Module", "keras"])
def test_a_dropped_model_and_its_copy_free_their_graphs(name):
    graphs = weakref.WeakSet()

    def double(x):
        graphs.update([x.graph] if tf.is_symbolic_tensor(x) else [])
        return 2 * x

    model = MODELS[name](double)
    for each in (model, model.copy()):
        each.begin_update(X)[1](X)
    assert graphs
    del model, each
    gc.collect()
    gc.collect()
    assert not graphs
