"""The operators and types that real architectures need beyond the common layers."""

import contextlib
import math
import re
import time

import keras
import numpy
import paddle
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import rnn

import thinc_shims as ts
from tests.reference import close, random
from thinc_shims.exporting import progress

from .artifacts import FORMATS, assert_exports, load

slow = pytest.mark.slow


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


class PaddleFunction(paddle.nn.Layer):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def images(rows, size):
    return random(rows, 4, size + 4, 2 * size + 5)


def signals(rows, size):
    return random(rows, 4 * size + 16)


def bicubic(x):
    return [
        F.interpolate(x, (3, 14), mode="bicubic"),
        F.interpolate(x, (9, 4), mode="bicubic", align_corners=True),
        F.interpolate(x, scale_factor=2, mode="bicubic"),
    ]


def transforms(x):
    return (
        torch.fft.fft2(x.reshape(x.shape[0], 4, -1)).real,
        torch.fft.rfft(x).abs(),
        torch.fft.irfft(torch.fft.rfft(x) * 2, x.shape[1]),
        torch.fft.ifft(x, norm="ortho").imag,
    )


def spectrogram(x):
    return torch.stft(x, 8, 4, window=torch.hann_window(8), return_complex=True).abs()


def rearranged(x):
    y = paddle.roll(paddle.repeat_interleave(x, 2, axis=-1), [1, -3], [2, 3])
    y = paddle.nn.functional.channel_shuffle(y, 2)
    uneven = paddle.repeat_interleave(y, paddle.to_tensor([2, 0, 1, 1]), axis=1)
    return paddle.nn.functional.pixel_shuffle(y, 2), uneven


def grouped():
    norm = keras.layers.Normalization(mean=[0, 1, 2, 3], variance=[1, 2, 3, 4])
    return keras.Sequential([keras.Input((None, 4)), norm, keras.layers.Conv1D(4, 1, groups=2)])


def normalized_pixel():
    layers = [keras.layers.Conv2D(4, 3, padding="same"), keras.layers.LayerNormalization()]
    return keras.Sequential([keras.Input((1, 1, 4)), *layers, keras.layers.Dense(4)])


def bucketed():
    return keras.Sequential([keras.Input((4,)), keras.layers.Discretization([-1.0, 0.0, 0.5])])


def attention_to_nothing(x):
    mask = (x[..., :1] > 0) & (x[..., 1:2] > 0).mT
    return F.scaled_dot_product_attention(x[:, None], x[:, None], x[:, None], mask[:, None])


@pytest.mark.parametrize(
    ("make", "inputs", "format"),
    [
        (normalized_pixel, lambda rows, _: random(rows, 1, 1, 4), "onnx"),
        (bucketed, lambda rows, _: random(rows, 4).round(1), "onnx"),
        (lambda: Function(attention_to_nothing), lambda rows, size: random(rows, size, 4), "onnx"),
        (lambda: Function(lambda x: tuple(bicubic(x))), images, "saved_model"),
        (lambda: Function(transforms), signals, "saved_model"),
        pytest.param(lambda: Function(spectrogram), signals, "saved_model", marks=slow),
        (lambda: PaddleFunction(rearranged), images, "onnx"),
        pytest.param(lambda: PaddleFunction(rearranged), images, "saved_model", marks=slow),
        (grouped, lambda rows, size: random(rows, size, 4), "onnx"),
    ],
)
def test_operators_export_at_every_size(make, inputs, format, tmp_path):
    assert_exports(ts.wrap(make()), inputs, tmp_path, format)


def narrow_torch():
    return nn.Sequential(nn.Linear(4, 8), nn.LayerNorm(8), nn.GELU(), nn.Linear(8, 2)).bfloat16()


def narrow_keras():
    dense = [keras.layers.Dense(size, "tanh", dtype="bfloat16") for size in (8, 2)]
    return keras.Sequential([keras.Input((4,)), *dense])


def narrow_jax():
    from flax import nnx

    return nnx.Linear(4, 2, dtype="bfloat16", param_dtype="bfloat16", rngs=nnx.Rngs(0))


@pytest.mark.parametrize(
    "make",
    [narrow_torch, pytest.param(narrow_keras, marks=slow), pytest.param(narrow_jax, marks=slow)],
)
@pytest.mark.parametrize("format", FORMATS)
def test_a_bfloat16_model_exports_with_float32_at_its_ends(make, format, tmp_path):
    model, X = ts.wrap(make()), random(9, 4)
    signature = ts.export(model, tmp_path / "m", X[:2], format)
    (found,) = load(tmp_path / "m")({signature.user_inputs[0]: X}).values()
    assert found.dtype == "float32"
    close(found, model.predict(X), 0.03)


def test_a_saved_model_takes_any_name_of_a_weight(tmp_path):
    params = {"_é ~": {"a:b": random(4, 2)}, "_è ~": {"a:b": random(2)}}
    model = ts.JaxWrapper(lambda p, x: x @ p["_é ~"]["a:b"] + p["_è ~"]["a:b"], params)
    assert_exports(model, lambda rows, _: random(rows, 4), tmp_path, "saved_model")


class Packed(nn.LSTM):
    def forward(self, x, lengths):
        packed = rnn.pack_padded_sequence(x, lengths, True, enforce_sorted=False)
        return rnn.pad_packed_sequence(super().forward(packed)[0], True)[0]


@pytest.mark.parametrize("format", ["onnx", pytest.param("saved_model", marks=slow)])
def test_a_packed_lstm_exports_though_no_row_of_the_example_is_full(format, tmp_path):
    model, lengths = ts.wrap(Packed(4, 3)), numpy.array([1, 2])
    signature = ts.export(model, tmp_path / "m", (random(2, 3, 4), lengths), format)
    X = (random(3, 6, 4), numpy.array([4, 1, 2]))
    (found,) = load(tmp_path / "m")(dict(zip(signature.user_inputs, X, strict=True))).values()
    close(found, numpy.pad(model.predict(X), [(0, 0), (0, 2), (0, 0)]))


class Same(nn.Conv1d):
    def forward(self, x):
        (size,), (stride,), n = self.kernel_size, self.stride, x.shape[-1]
        total = max((math.ceil(n / stride) - 1) * stride + size - n, 0)
        return super().forward(F.pad(x, (total // 2, total - total // 2)))


@slow
def test_same_padding_keeps_its_dynamic_size_and_does_not_take_long(tmp_path):
    model = ts.wrap(nn.Sequential(*[Same(2, 2, 3 + i % 3, 1 + i % 2) for i in range(12)]))
    start, sizes = time.process_time(), [(2, size) for size in range(1, 200, 7)]
    assert_exports(model, lambda rows, n: random(rows, 2, n + 64), tmp_path, "onnx", sizes)
    assert time.process_time() - start < 120


def shrinking(base):
    class Shrinking(base):
        def __init__(self):
            super().__init__()
            self.window = 3

        def forward(self, x):
            self.window = min(self.window, x.shape[1])
            return x * self.window

    return Shrinking()


@pytest.mark.parametrize("base", [nn.Module, paddle.nn.Layer])
def test_trial_runs_do_not_adjust_a_model_to_their_sizes(base, tmp_path):
    module, X = shrinking(base), random(2, 5, 4)
    with contextlib.suppress(ts.ShimError):  # Whether it exports is beside the point.
        ts.export(ts.wrap(module), tmp_path / "m.onnx", X)
    assert module.window == 3
    close(ts.wrap(module).predict(X), 3 * X)


def test_a_count_of_calls_that_changes_the_outputs_is_refused_and_put_back(tmp_path):
    class Counting(nn.Module):
        def forward(self, x):
            self.calls += 1
            return x * self.calls

    module = Counting()
    module.calls = 0
    with pytest.raises(ts.ShimError, match="differs from the live model"):
        ts.export(ts.wrap(module), tmp_path / "m.onnx", random(2, 4))
    assert module.calls == 0


def test_a_long_export_says_what_it_is_doing(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(progress, "INTERVAL", 0.02)
    ts.export(nn.Linear(4, 2), tmp_path / "m.onnx", random(2, 4))
    assert re.search(r"Exporting for \d+ s: converting layer 'pytorch'", capsys.readouterr().err)


@pytest.mark.parametrize(
    ("function", "is_a_size"),
    [(lambda x: x if x.sum() > 0 else -x, False), (lambda x: x * len(list(x)), True)],
)
def test_a_failure_names_the_layer_and_blames_sizes_only_if_they_are_the_cause(
    function, is_a_size, tmp_path
):
    model = nn.Sequential(nn.Linear(4, 4), Function(function))
    with pytest.raises(ts.ShimError) as caught:
        ts.export(model, tmp_path / "m.onnx", random(2, 4))
    assert ("dims=" in str(caught.value)) == is_a_size
    assert is_a_size or "its layer '1' (Function)" in str(caught.value)


@slow
@pytest.mark.parametrize(
    ("name", "size"),
    [
        ("alexnet", 64),
        ("densenet121", 32),
        ("inception_v3", 80),
        ("mobilenet_v1", 32),
        ("mobilenet_v3_small", 32),
        ("resnext50_32x4d", 32),
        ("shufflenet_v2_swish", 32),
        ("vgg11", 32),
    ],
)
def test_the_other_families_of_paddle_vision_export(name, size, tmp_path):
    model, X = ts.wrap(getattr(paddle.vision.models, name)(num_classes=0)), random(3, 3, size, size)
    fixed = ts.signature(model, X[:2], dims=(None, 3, size, size))
    ts.export(model, tmp_path / "m.onnx", X[:2], signature=fixed)
    (found,), expected = (
        load(tmp_path / "m.onnx")({fixed.user_inputs[0]: X}).values(),
        model.predict(X),
    )
    close(found / abs(expected).max(), expected / abs(expected).max(), 1e-3)
