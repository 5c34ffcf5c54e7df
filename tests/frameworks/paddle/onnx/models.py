"""Paddle layers that use every operator of the table between them."""

import paddle
import paddle.nn.functional as F
from paddle import nn

STEPS = ("x", "float32", ("batch", "steps", 8))
IDS = ("ids", "int64", ("batch", "steps"))
MASK = ("mask", "bool", ("batch", "steps"))
BARE = {"weight_attr": False, "bias_attr": False}


class Each(nn.Layer):
    """Gives the outputs of several layers for the same input."""

    def __init__(self, *layers):
        super().__init__()
        self.layers = nn.LayerList(layers)

    def forward(self, x):
        return [layer(x) for layer in self.layers]


class Repeating(nn.Layer):
    def forward(self, x):
        rolled = paddle.roll(paddle.repeat_interleave(x, 2, axis=-1), [1, -3], [2, 3])
        return paddle.repeat_interleave(rolled, paddle.to_tensor([2, 0, 1, 1]), axis=1)


def dense():
    activations = (
        *(nn.GELU(), nn.GELU(True), nn.Silu(), nn.ELU(0.5), nn.CELU(2.0), nn.SELU(), nn.Swish()),
        *(nn.Hardswish(), nn.Hardsigmoid(), nn.Hardtanh(), nn.Mish(), nn.Softplus(2, 1)),
        *(nn.LeakyReLU(0.2), nn.ReLU(), nn.ReLU6(), nn.GLU(), nn.Sigmoid(), nn.LogSigmoid()),
        *(nn.Tanh(), nn.Tanhshrink(), nn.Softsign(), nn.Softmax(1), nn.LogSoftmax(), nn.PReLU()),
    )
    norms = (nn.LayerNorm(8), nn.LayerNorm(8, 1e-3, **BARE), nn.BatchNorm1D(8, data_format="NLC"))
    dropouts = (nn.Dropout(), nn.Dropout(0.3, mode="downscale_in_infer"))
    return Each(nn.Linear(8, 3), *activations, *norms, *dropouts), [STEPS]


def lines():
    layers = Each(
        nn.Conv1D(4, 6, 3, padding=2, dilation=2, stride=2, groups=2),
        nn.Conv1D(4, 8, 3, padding="same", groups=4, dilation=2),
        nn.Conv1D(4, 2, 4, padding="same", stride=2, bias_attr=False),
        nn.Conv1D(4, 2, 3, padding=[2, 0]),
        *(
            nn.Conv1D(4, 2, 3, padding=1, padding_mode=m)
            for m in ("reflect", "replicate", "circular")
        ),
        nn.Conv1DTranspose(4, 6, 3, 2, 1, 1, groups=2, dilation=2),
        *(
            nn.MaxPool1D(2, ceil_mode=True),
            nn.AvgPool1D(3, 2, 1),
            nn.AvgPool1D(3, 2, 1, False, True),
        ),
        *(nn.AdaptiveAvgPool1D(1), nn.AdaptiveMaxPool1D(1), nn.AdaptiveMaxPool1D(3)),
        *(nn.BatchNorm1D(4), nn.GroupNorm(2, 4), nn.InstanceNorm1D(4), nn.PReLU(4)),
        nn.Upsample(scale_factor=2, mode="linear", data_format="NCW"),
    )
    return layers, [("x", "float32", ("batch", 4, "width"))]


def images():
    layers = Each(
        nn.Sequential(nn.Conv2D(4, 6, 3, 2, 1), nn.BatchNorm2D(6), nn.Dropout2D(), nn.Flatten()),
        nn.Conv2D(4, 4, (3, 2), padding=[1, 0, 2, 1], groups=4),
        nn.Conv2D(4, 2, 2, padding="valid", dilation=(1, 2)),
        *(
            nn.Conv2DTranspose(4, 2, 3, 2, 1),
            nn.Conv2DTranspose(4, 1, 2),
            nn.Conv2DTranspose(4, 4, 2, groups=4),
        ),
        *(nn.MaxPool2D(3, 2, 1), nn.MaxPool2D(2, padding="same"), nn.AvgPool2D(2, ceil_mode=True)),
        *(nn.AdaptiveAvgPool2D((2, 3)), nn.AdaptiveMaxPool2D(2), nn.BatchNorm(4)),
        *(nn.Pad2D([1, 0, 2, 3], value=0.5), nn.InstanceNorm2D(4, **BARE)),
        *(nn.ChannelShuffle(2), nn.PixelShuffle(2), Repeating()),
        nn.Upsample(scale_factor=2),
        nn.Upsample([5, 7], mode="bilinear"),
        nn.Upsample(scale_factor=2, mode="bilinear", align_corners=True),
    )
    return layers, [("x", "float32", ("batch", 4, "height", "width"))]


def channels_last():
    last = {"data_format": "NHWC"}
    layers = Each(
        *(nn.Conv2D(4, 6, 3, 2, 1, **last), nn.Conv2DTranspose(4, 2, 2, **last)),
        *(nn.BatchNorm2D(4, **last), nn.GroupNorm(2, 4, **last), nn.PReLU(4, **last)),
        *(nn.MaxPool2D(2, **last), nn.AdaptiveAvgPool2D(2, **last), nn.Pad2D([1, 0, 2, 3], **last)),
    )
    return layers, [("x", "float32", ("batch", "height", "width", 4))]


def volumes():
    layers = Each(
        *(nn.Conv3D(2, 3, 2, padding=1), nn.MaxPool3D(2), nn.AdaptiveMaxPool3D(1)),
        nn.Upsample(scale_factor=2, mode="trilinear", data_format="NCDHW"),
    )
    return layers, [("x", "float32", ("batch", 2, 4, "height", "width"))]


class Recurrent(nn.Layer):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(8, 5, 2, direction="bidirect", dropout=0.5)
        self.gru = nn.GRU(8, 5, direction="bidirect")
        self.plain = nn.SimpleRNN(8, 5, activation="relu", time_major=True)

    def forward(self, x, mask):
        lengths = mask.astype("int64").sum(1)
        y, (h, c) = self.lstm(x, None, lengths)
        first = paddle.stack([x[:, 0, :5], x[:, -1, 3:]])
        return [y, h, c, *self.gru(x, first, lengths), *self.plain(x)]


class Encoder(nn.Layer):
    def __init__(self):
        super().__init__()
        self.words = nn.Embedding(9, 8, padding_idx=1)
        self.places = nn.Embedding(20, 8)
        self.encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 12), 1)
        self.register_buffer("shift", paddle.rand([8]), persistable=False)
        self.loose = paddle.rand([8])

    def forward(self, ids, mask):
        x = self.words(ids) + self.places(paddle.arange(ids.shape[1])) + self.shift * self.loose
        y = self.encoder(x, mask.unsqueeze([1, 2]))
        return [paddle.matmul(y, self.words.weight, transpose_y=True)]


class Arithmetic(nn.Layer):
    def forward(self, x, mask):
        w, n = mask.astype("float32").unsqueeze(-1), (x * 5).astype("int64")
        positive, keep = x.abs() + 0.5, mask[:, :, None]
        return [
            (x * w).sum(1) / w.sum(1).clip(min=1e-9),
            *(x.ceil(), x.floor(), x.sign(), x.cos(), x.sin(), x.erf(), x.exp(), x.square()),
            *(positive.log(), positive.log1p(), positive.sqrt(), positive.rsqrt(), 2 / positive),
            *(positive.reciprocal(), positive**x, x.pow(2), 1 - x, x - w, x % 0.7, n % 3, n // 3),
            *(paddle.scale(x, 2.0, 1.0, False), x.maximum(w), x.minimum(w), n.clip(min=0), n / 2),
            *(x > w, x >= w, x < w, x <= w, n == 1, n != 1, x.isnan(), x.isinf(), ~mask),
            *(keep & (x > 0), keep | (x > 0), keep ^ (x > 0), mask.logical_not()),
            *(keep.logical_and(x > 0), keep.logical_or(x > 0), keep.logical_xor(x > 0)),
            *(paddle.where(keep, x, paddle.full_like(x, -1.0)), x.masked_fill(keep, 2.0)),
            *(x.max(1), x.min([0, 2], keepdim=True), x.mean(), x.std(-1), x.logsumexp(1)),
            *(mask.sum(1), mask.all(1), mask.any(), x.argmax(-1), x.argmin(), x.cumsum(1)),
            *(F.normalize(x, axis=-1), paddle.einsum("btd,bsd->bts", x, x)),
            paddle.bmm(x, x.transpose([0, 2, 1])),
            F.scaled_dot_product_attention(*[x.unsqueeze(2)] * 3, is_causal=True, training=False),
        ]


class Rearranging(nn.Layer):
    def forward(self, x, mask):
        rows, steps, width = x.shape
        lengths, square = mask.sum(1), paddle.ones([steps, steps])
        return [
            *(x[:, ::2, 1:], x[:, ::-1], x[:, -1], x[0, :, None], x[:, : steps - 1], x.flip(1)),
            *(x[:, steps - steps - 1], x[paddle.arange(rows), (lengths - 1).clip(min=0)]),
            *(x.reshape([rows, steps, 2, width // 2]), x.flatten(0, 1), x[:, :1].squeeze([1, 2])),
            *(paddle.concat(x.split(2, -1)[::-1], 1), *x.split([1, -1, 2], -1), x.unbind(2)[3]),
            *(paddle.stack([x, x], -1), x[:, :1].expand([-1, steps, -1]), x[:1].expand_as(x)),
            *(x.tile([2, 1]), x.tile([2, 1, steps, 1]), square.triu(1), square.tril(), x.clone()),
            *(paddle.zeros([rows, 3]), paddle.to_tensor([1.0, 2.0]), paddle.shape(x), x.numel()),
            x.take_along_axis(x.argmax(1, keepdim=True), 1, broadcast=False),
            *(x.gather(paddle.arange(2), 2), x.index_select(paddle.arange(3), 2)),
            *(F.one_hot(x.argmax(-1), 8), F.sequence_mask(lengths), F.sequence_mask(lengths, 20)),
            F.pad(x, [0, 0, 1, 2, 3, 0], value=2.0),
        ]


MODELS = {
    **{make.__name__: make for make in (dense, lines, images, channels_last, volumes)},
    "recurrent": lambda: (Recurrent(), [STEPS, MASK]),
    "encoder": lambda: (Encoder(), [IDS, MASK]),
    "arithmetic": lambda: (Arithmetic(), [STEPS, MASK]),
    "rearranging": lambda: (Rearranging(), [STEPS, MASK]),
}
