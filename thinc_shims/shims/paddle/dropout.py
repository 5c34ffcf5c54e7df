"""Where Paddle's layers keep their dropout rates."""

from collections.abc import Sequence

from paddle import nn
from paddle.nn.layer.rnn import RNNBase

_RATES = (
    ((nn.Dropout, nn.Dropout2D, nn.Dropout3D, nn.AlphaDropout, nn.FeatureAlphaDropout), "p"),
    ((nn.MultiHeadAttention, RNNBase), "dropout"),
)


def rates(layers: Sequence[nn.Layer]) -> list[tuple[nn.Layer, str]]:
    """Each layer that has a rate, and the name of the attribute."""
    return [(layer, name) for layer in layers for kind, name in _RATES if isinstance(layer, kind)]
