"""Exports from TensorFlow, JAX and Thinc at many sizes, and the sizes that the check tries."""

import jax
import keras
import numpy
import pytest
import tensorflow as tf
from jax import lax
from thinc import api

from thinc_shims import JaxWrapper, ShimError, export, registry, signature
from thinc_shims.frameworks.tensorflow import export_operators

from .artifacts import FORMATS, assert_exports
from .covered import floats
from .sweeps import assert_right_at_all_widths, images

KERNEL = floats(2, 2, 2, 2)


class Calling(tf.Module):
    def __init__(self, function):
        self.function = function

    def __call__(self, x):
        return self.function(x)


def in_tensorflow(x):
    n = tf.range(tf.shape(x)[2]) - 9
    f = tf.cast(n, "float32")
    old = tf.compat.v1.image.resize_nearest_neighbor
    return (
        *(tf.image.resize(x, (4, 14), method) for method in ("nearest", "bilinear")),
        *(tf.image.resize(x, (4, 41), "nearest"), old(x, (4, 14)), old(x, (1, 15), True)),
        *(tf.nn.conv2d(x, KERNEL, stride, "SAME") for stride in (2, 5)),
        *(tf.nn.conv2d(x, KERNEL, 1, "SAME", dilations=3), tf.range(0.0, 1.0, 1 / (f[-1] + 10))),
        tf.nn.depthwise_conv2d(x, KERNEL, [1, 5, 5, 1], "SAME"),
        *(tf.nn.max_pool(x, 2, 5, "SAME"), tf.nn.avg_pool(x, 3, 7, "SAME")),
        *(n // 4, n // -4, n % 4, n % -4, f % 0.1, f % -0.3, f // 0.25, tf.round(f / 2)),
        *(tf.reduce_sum(each, 2) for each in (x[:, :, -9::-1], x[:, :, :-9:-1], x[:, :, :-9])),
    )


def test_tensorflows_rounding_is_kept_in_onnx(tmp_path):
    assert_right_at_all_widths(Calling(in_tensorflow), tmp_path / "m.onnx", axis=2)


def in_jax(weights, x):
    kinds, n = ("SAME", "SAME_LOWER"), jax.numpy.arange(x.shape[3]) - 5
    return (
        *(n // 4, n % -4, n % 0.1, lax.round(n / 2), jax.numpy.round(n / 2)),
        weights["w"][0, 0][n + 5],
        *(x + (x.shape[3] - 10) // 3, x + (5 - x.shape[3]) % 3),
        *(lax.conv(x[:, :, 0], weights["w"], (3,), kind) for kind in kinds),
        *(lax.reduce_window(x, 0.0, lax.add, (1, 1, 1, 2), (1, 1, 1, 5), kind) for kind in kinds),
    )


@pytest.mark.slow
@pytest.mark.parametrize("file", ["m.onnx", "saved"])
def test_jaxs_padding_and_rounding_are_kept(file, tmp_path):
    weights = {"w": jax.numpy.asarray(floats(2, 2, 4))}
    assert_right_at_all_widths(JaxWrapper(in_jax, weights), tmp_path / file, range(1, 11))


@pytest.mark.slow
@pytest.mark.parametrize("file", ["m.onnx", "saved"])
def test_keras_pads_and_resizes_as_it_does_live(file, tmp_path):
    x, layers = keras.Input((8, None, 2)), keras.layers
    each = (
        *(layers.Conv2D(2, 2, 5, "same"), layers.Conv2D(2, 3, 2, "same")),
        *(layers.MaxPool2D(3, 2, "same"), layers.AveragePooling2D(2, 5, "same")),
        *(layers.Conv2DTranspose(2, 3, 2, "same"), layers.Resizing(4, 14, "nearest")),
    )
    model = keras.Model(x, tuple(layer(x) for layer in each))
    assert_right_at_all_widths(model, tmp_path / file, (*range(1, 8), 26, 49), axis=2)


@pytest.mark.parametrize("format", FORMATS)
def test_thincs_slices_are_pythons(format, tmp_path):
    parts = [slice(-9, None, -1), slice(None, -9, -2), slice(9, 0, -3), slice(3, -9), slice(-9, 50)]
    model = api.concatenate(*(api.array_getitem((slice(None), part)) for part in parts))
    shapes = [(2, width) for width in range(1, 15)]
    assert_exports(model, floats, tmp_path, format, shapes)


@pytest.mark.parametrize("format", FORMATS)
def test_a_quotient_is_not_taken_by_a_reciprocal(format, tmp_path):
    rule = lambda graph, layer, X: graph.op("Floor", graph.op("Div", X, 41.0))  # noqa: E731
    registry.export_rules.register("quotient")(rule)
    model = api.Model("quotient", lambda _, X, is_train: (numpy.floor(X / 41), None))

    def multiples(rows, _):
        return 41 * numpy.arange(rows, dtype="float32")[:, None]

    assert_exports(model, multiples, tmp_path, format, [(100, 1)])


def test_the_check_tries_each_remainder_of_a_stride(tmp_path, monkeypatch):
    monkeypatch.delitem(export_operators.REWRITES, "Conv")
    module, X = Calling(lambda x: tf.nn.conv2d(x, KERNEL, [1, 5], "SAME")), images(16, 2)
    with pytest.raises(ShimError, match=r"\(\d+, \d+, 35, 2\).*differs"):
        export(module, tmp_path / "m.onnx", X, signature=signature(module, X))


def test_the_check_tries_a_round_size(tmp_path):
    def blocks(weights, x):  # While it is traced, no size equals a number.
        return x * weights["w"] if x.shape[1] % 16 == 0 else x + 1

    with pytest.raises(ShimError, match=r"96.*differs"):
        export(JaxWrapper(blocks, {"w": jax.numpy.ones(1)}), tmp_path / "m", floats(2, 5))
