"""The encoders of other spaCy packages, as modules from `(ids, mask)` to the pieces' vectors."""

from collections.abc import Sequence

import torch
from torch import nn


class HuggingFaceEncoder(nn.Module):
    def __init__(self, transformer: nn.Module) -> None:
        super().__init__()
        self.transformer = transformer

    def forward(self, ids: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        return self.transformer(input_ids=ids.long(), attention_mask=mask.long())[0]


class CuratedEncoder(nn.Module):
    """With `mix`, the output is a weighted sum of the embeddings and of all layers."""

    def __init__(self, encoder: nn.Module, padding_id: int, mix: Sequence[float] | None) -> None:
        super().__init__()
        self.encoder, self.padding_id, self.mix = encoder, padding_id, mix

    def forward(self, ids: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        layers = self.encoder(ids.long().masked_fill(~mask, self.padding_id)).all_outputs
        if self.mix is None:
            return layers[-1]
        return sum(weight * layer for weight, layer in zip(self.mix, layers, strict=True))
