import paddle
from paddle import nn

from thinc_shims.registry.recipes import register

from .sizes import check_sizes


@register("thinc_shims.PaddleCNN.v1")
class PaddleCNN(nn.Layer):
    def __init__(self, width: int, depth: int = 4, window_size: int = 1) -> None:
        check_sizes(width, depth, window_size)
        super().__init__()
        size = 2 * window_size + 1
        self.convs = nn.LayerList(
            nn.Conv1D(width, width, size, padding="same", data_format="NLC") for _ in range(depth)
        )
        self.norms = nn.LayerList(nn.LayerNorm(width) for _ in range(depth))
        self.dropout = nn.Dropout(0.0)

    def forward(self, X: paddle.Tensor, mask: paddle.Tensor) -> paddle.Tensor:
        real = mask.unsqueeze(2).astype(X.dtype)
        # Paddle rewrites this for an export, and its own zip takes no `strict`.
        for conv, norm in zip(self.convs, self.norms):  # noqa: B905
            X = X + self.dropout(nn.functional.relu(conv(norm(X) * real)))
        return X
