"""An export computes what Paddle does at every size."""

import paddle
import paddle.nn.functional as F
import pytest
from paddle import nn

from tests.exporting.sweeps import WIDTHS, assert_right_at_all_widths

from .models import Each


class Stacking(nn.Layer):
    def forward(self, x):
        return paddle.stack([x, -x, x * x], 2)


def resizing():
    volume = {"mode": "trilinear", "data_format": "NCDHW"}
    line = {"mode": "linear", "data_format": "NCW"}
    return Each(
        nn.Upsample([4, 14]),
        *(nn.Upsample(scale_factor=scale) for scale in (0.5, 0.7, 1.05, [2.0, 1.05], 3)),
        *(nn.Upsample(size, mode="bilinear") for size in ([4, 14], [4, 1])),
        *(nn.Upsample(scale_factor=scale, mode="bilinear") for scale in (0.5, 0.7, 1.05)),
        nn.Upsample(scale_factor=0.7, mode="bilinear", align_mode=1),
        nn.Upsample(scale_factor=0.7, mode="bilinear", align_corners=True),
        nn.Upsample(scale_factor=0.7, data_format="NHWC"),
        nn.Sequential(nn.Flatten(1, 2), nn.Upsample(scale_factor=0.7, **line)),
        nn.Sequential(Stacking(), nn.Upsample(scale_factor=0.7, **volume)),
    )


def sliding():
    return Each(
        *(nn.Conv2D(2, 2, 2, 5, "SAME"), nn.Conv2D(2, 2, 3, 2, "SAME", groups=2)),
        *(nn.Conv2D(2, 2, 2, 2, 3, 2), nn.Conv2DTranspose(2, 2, 2, 3, 1, 2)),
        *(nn.MaxPool2D(1, 2, "SAME"), nn.MaxPool2D(3, 7, "SAME"), nn.MaxPool2D(3, 3)),
        *(nn.AvgPool2D(1, [1, 3], "SAME"), nn.AvgPool2D(4, 3, "SAME", exclusive=False)),
        *(nn.AvgPool2D(3, 2, [0, 1, 2, 0], exclusive=False), nn.AvgPool2D(3, 3, exclusive=False)),
        *(nn.AvgPool2D(3, 2, 1, True, exclusive) for exclusive in (True, False)),
        *(nn.MaxPool2D(3, 2, 1, ceil_mode=True), nn.AvgPool2D(3, 2, 0, True, False)),
        *(nn.AdaptiveAvgPool2D((2, 5)), nn.AdaptiveMaxPool2D((2, 5))),
    )


class Indexing(nn.Layer):
    def forward(self, x):
        n = paddle.arange(x.shape[-1]) - 9
        f = n.astype("float32")
        slices = (x[..., -9::-1], x[..., :-9:-1], x[..., 9:2:-2], x[..., :-9:2], x[..., 7:-9])
        return [
            *(n // 4, n // -4, n % -4, f % 0.1, f // 0.1, f % -0.3, f // -0.3),
            *(each.sum(-1) for each in slices),
            *(x[..., -9:], F.pad(x, [2, 3, 0, 0], "replicate")),
            paddle.arange(0, x.shape[-1], 0.3, dtype="float32"),
        ]


@pytest.mark.parametrize("file", ["m.onnx", pytest.param("saved", marks=pytest.mark.slow)])
@pytest.mark.parametrize(("make", "least"), [(resizing, 2), (sliding, 1), (Indexing, 1)])
def test_what_rounds_is_right_at_every_width(make, least, file, tmp_path):
    assert_right_at_all_widths(make(), tmp_path / file, WIDTHS[least - 1 :])
