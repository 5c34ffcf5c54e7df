"""Arrays that hold no numbers, or lie oddly in memory, at the doors beside a model's inputs."""

import ml_dtypes
import numpy
import paddle
import pytest
import tensorflow as tf
import thinc.api
import torch

import thinc_shims as ts
from tests.conformance.test_arrays import LAYOUTS
from tests.reference import close, random
from thinc_shims import arrays

W = random(2, 4)
NOT_NUMBERS = [numpy.zeros(W.shape, x) for x in ("U3", "S3", "T", "M8[s]", "V4", [("a", "f4")])]
OBJECTS = W.astype(object)


@pytest.mark.parametrize("layout", sorted(LAYOUTS.keys() - {"float64"}))
def test_our_optimizer_steps_any_layout_as_thinc_steps_a_plain_copy(layout):
    dW = random(2, 4, seed=1)
    expected, _ = thinc.api.Adam(0.1)((1, "W"), W.copy(), dW.copy())
    for pair in ((LAYOUTS[layout](W.copy()), dW.copy()), (W.copy(), LAYOUTS[layout](dW.copy()))):
        weights, gradient = ts.Adam(0.1)((1, "W"), *pair)
        close(weights, expected)
        assert not gradient.any()


def test_our_optimizer_stays_inside_a_reversed_array():
    memory = numpy.ones(24, "f")
    ts.Adam(0.1)((1, "W"), memory[15:7:-1], numpy.ones(8, "f"))
    close(memory, [1] * 8 + [0.9] * 8 + [1] * 8, 0.001)


@pytest.mark.parametrize("wrong", [*NOT_NUMBERS, OBJECTS, W[:1]])
def test_our_optimizer_refuses_what_is_no_gradient(wrong):
    optimizer = ts.Adam()
    with pytest.raises(ts.ShimError, match=r"'W' has (dtype|shape)"):
        optimizer((1, "W"), W.copy(), wrong)
    assert not optimizer.nr_update


@pytest.mark.parametrize("wrong", NOT_NUMBERS)
def test_text_dates_and_records_never_become_weights(wrong):
    model = ts.wrap(torch.nn.Linear(4, 2))
    key = model.shims[0].weights.paths["weight"].key
    with pytest.raises(ts.ShimError, match="has dtype"), model.use_params({key: wrong}):
        pass
    with pytest.raises(ts.ShimError, match="'W' has dtype"):
        ts.JaxWrapper(lambda _, x: x, {"W": wrong})


def test_objects_are_copied_and_compared_as_objects():
    frozen = OBJECTS.view()
    frozen.flags.writeable = False
    for copy in (arrays.aligned_copy(OBJECTS), arrays.writable_view(frozen)):
        assert copy.flags.owndata and arrays.is_equal(copy, OBJECTS)


class Named(tf.Module):
    def __init__(self):
        self.scale, self.word = tf.Variable(2.0), tf.Variable(b"a\0")

    def __call__(self, x):
        return x * self.scale, self.word + tf.strings.as_string(tf.shape(x)[0]) + b"\0"


def test_a_string_variable_and_output_keep_their_bytes():
    model = ts.wrap(Named())
    assert model.copy().predict(W)[1].item() == b"a\x002\0"
    ts.signature(model, W)
    with pytest.raises(ts.ShimError, match="'word' has the unsupported type 'object'"):
        model.to_bytes()


def test_paddles_8_bit_floats_come_out_as_numbers():
    class Narrow(paddle.nn.Layer):
        def forward(self, x):
            return x.astype("float8_e4m3fn")

    close(ts.wrap(Narrow()).predict(W), W.astype(ml_dtypes.float8_e4m3fn).astype("f"))
