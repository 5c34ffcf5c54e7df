import torch
from torch import nn

from thinc_shims.registry.recipes import register

from .sizes import check_sizes


@register("thinc_shims.TorchCNN.v1")
class TorchCNN(nn.Module):
    def __init__(self, width: int, depth: int = 4, window_size: int = 1) -> None:
        check_sizes(width, depth, window_size)
        super().__init__()
        size = 2 * window_size + 1
        self.convs = nn.ModuleList(
            nn.Conv1d(width, width, size, padding="same") for _ in range(depth)
        )
        self.norms = nn.ModuleList(nn.LayerNorm(width) for _ in range(depth))
        self.dropout = nn.Dropout(0.0)

    def forward(self, X: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        for conv, norm in zip(self.convs, self.norms, strict=True):
            hidden = conv((norm(X) * mask[:, :, None]).transpose(1, 2)).transpose(1, 2)
            X = X + self.dropout(torch.relu(hidden))
        return X
