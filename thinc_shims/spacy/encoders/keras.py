from typing import Any

import keras
from keras import layers, ops

from thinc_shims.registry.recipes import register

from .sizes import check_sizes


@register("thinc_shims.KerasCNN.v1")
class KerasCNN(keras.Model):
    def __init__(self, width: int, depth: int = 4, window_size: int = 1) -> None:
        check_sizes(width, depth, window_size)
        super().__init__()
        self.input_spec = keras.InputSpec(ndim=3, axes={-1: width})
        size = 2 * window_size + 1
        self.convs = [layers.Conv1D(width, size, padding="same") for _ in range(depth)]
        self.norms = [layers.LayerNormalization(epsilon=1e-5) for _ in range(depth)]
        self.dropout = layers.Dropout(0.0)

    def call(self, X: Any, mask: Any) -> Any:
        real = ops.cast(mask[:, :, None], X.dtype)
        for conv, norm in zip(self.convs, self.norms, strict=True):
            X = X + self.dropout(ops.relu(conv(norm(X) * real)))
        return X
