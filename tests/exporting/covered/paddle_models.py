from paddle import nn

from . import channels_first, ids, items, rows, steps


def convolutions():
    return nn.Sequential(nn.Conv2D(4, 6, 3, 2, 1), nn.ReLU(), nn.Conv2D(6, 2, 3, groups=2))


def pools():
    return nn.Sequential(nn.MaxPool2D(2), nn.AvgPool2D(2), nn.AdaptiveAvgPool2D(1), nn.Flatten())


def norms():
    return nn.Sequential(nn.BatchNorm2D(4), nn.GroupNorm(2, 4), nn.LayerNorm(8))


def encoder():
    return nn.TransformerEncoderLayer(4, 2, 8)


MODELS = {
    "Dense": [(lambda: nn.Sequential(nn.Linear(4, 5), nn.GELU(), nn.Linear(5, 3)), rows)],
    "Convolution": [(convolutions, channels_first)],
    "Pooling": [(pools, channels_first)],
    "Normalisation": [(norms, channels_first)],
    "Embedding": [(lambda: nn.Embedding(11, 3), ids)],
    "LSTM": [(lambda: nn.LSTM(4, 3, 2, "bidirect"), steps)],
    "GRU": [(lambda: nn.GRU(4, 3), steps)],
    "Attention": [(encoder, steps)],
    "`wrap_sequences`": [(lambda: nn.LSTM(4, 3, direction="bidirect"), items), (encoder, items)],
}
