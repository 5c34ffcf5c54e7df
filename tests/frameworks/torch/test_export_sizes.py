"""An export computes what torch does at every size, or is refused."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.exporting.sweeps import WIDTHS, assert_right_at_all_widths, images
from thinc_shims import ShimError, export, signature

FILES = ["m.onnx", pytest.param("saved", marks=pytest.mark.slow)]
KERNEL = torch.linspace(-1, 1, 16).reshape(2, 2, 2, 2)


class Calling(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def resizing(x):
    return (
        F.interpolate(x, (4, 14)),
        F.interpolate(x[:, :, 0], 14),
        F.interpolate(x, scale_factor=0.7),
        F.interpolate(x, scale_factor=(2.1, 1.05)),
        F.interpolate(x, scale_factor=(16.0, 2.1)),
        F.interpolate(x, scale_factor=0.5),
        F.interpolate(x, scale_factor=1.7, recompute_scale_factor=True),
        F.interpolate(x, scale_factor=0.7, mode="nearest-exact"),
        F.interpolate(x, (4, 1), mode="bilinear"),
        F.interpolate(x, scale_factor=(0.7, 1.05), mode="bilinear"),
        F.interpolate(x, scale_factor=0.7, mode="bilinear", align_corners=True),
        F.interpolate(x, scale_factor=(0.7, 1.05), mode="bicubic"),
    )


def dividing(x):
    width = x.shape[-1]
    n = torch.arange(width) - 9
    return (
        *(n // 4, n // -4, n % -4, n.fmod(4), n.div(4, rounding_mode="trunc"), (n / 2).round()),
        *(n // 0.1, n % 0.1, n.float() % -0.3, n.div(0.1, rounding_mode="floor"), 7 % (n + 10)),
        *(n.div(0.3, rounding_mode="trunc"), (n * 41 / 41).floor(), torch.arange(0, 1, 1 / width)),
        *(x + (5 - width) // 3, x * (1 / width), F.pad(x, (0, -width % 4))),
        *(x[..., : math.ceil(width / 5)], x[..., : torch.sym_int(width * 0.7) + 1]),
    )


def sliding(x):
    return (
        F.max_pool2d(x, 3, 2, 1, ceil_mode=True),
        F.max_pool2d(x, (1, 2), (1, 3), (0, 1), ceil_mode=True),
        F.avg_pool2d(x, 3, 2, 1, ceil_mode=True),
        F.avg_pool2d(x, 3, 2, 1, count_include_pad=False),
        F.conv2d(x, KERNEL, stride=5, padding=1),
        F.conv2d(x, KERNEL, padding="same", dilation=3),
        F.conv_transpose2d(x, KERNEL, stride=3, padding=1, output_padding=2),
        *(x.unfold(-1, 2, 3), x[..., -9:], x[..., 1:50:3], x.roll(7, -1)),
    )


@pytest.mark.parametrize("file", FILES)
@pytest.mark.parametrize(
    "function", [resizing, dividing, pytest.param(sliding, marks=pytest.mark.slow)]
)
def test_what_rounds_is_right_at_every_width(function, file, tmp_path):
    assert_right_at_all_widths(Calling(function), tmp_path / file, WIDTHS[1:])


class Resizing(nn.Module):
    def forward(self, x):
        return (
            F.interpolate(x, (4, 14)),
            F.interpolate(x, (4, x.shape[3] + 5)),
            F.interpolate(x, (4, 1), mode="bilinear"),
            F.interpolate(x, scale_factor=0.7),
            F.interpolate(x, scale_factor=1.05, mode="bilinear"),
        )


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize("script", [True, False])
def test_torchscript_resizes_as_torch_does(script, tmp_path):
    X = torch.from_numpy(images(20))
    module = torch.jit.script(Resizing()) if script else torch.jit.trace(Resizing(), X)
    assert_right_at_all_widths(module, tmp_path / "m.onnx", WIDTHS[1:])


class Fitting(nn.Module):
    def forward(self, x):
        return F.interpolate(x, scale_factor=14.5 / x.shape[3])


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_torchscript_that_computes_a_scale_is_refused(tmp_path):
    module, X = torch.jit.script(Fitting()), images(20)
    with pytest.raises(ShimError, match="a scale that it computes"):
        export(module, tmp_path / "m.onnx", X, signature=signature(module, X))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x * 2 if x.shape[-1] % 7 == 3 else x + 1,
        lambda x: x * 2 if x.shape[-1] == 512 else x + 1,
        lambda x: x.tensor_split(3, -1),
        lambda x: (x[..., :120], x[..., :120].mean(-1)),  # The trace drops the second slice.
    ],
)
def test_a_branch_on_a_size_is_refused(function, tmp_path):
    module, X = Calling(function), images(20)
    with pytest.raises(ShimError, match="reads a dynamic size"):
        export(module, tmp_path / "m.onnx", X, signature=signature(module, X))
