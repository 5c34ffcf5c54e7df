"""The masks that torch's layers get from `wrap_sequences`."""

import pytest
import torch
from torch import nn

import thinc_shims as ts
from tests.reference import close, random

X = random(5, 4)


@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.LSTM(4, 3, bidirectional=True),
        lambda: nn.MultiheadAttention(4, 2),
        lambda: nn.TransformerEncoder(
            nn.TransformerEncoderLayer(4, 2, 8, 0.0, batch_first=True), 2
        ),
    ],
)
def test_stock_layers_get_the_mask_that_they_expect(make):
    module = make()
    model = ts.wrap_sequences(module)
    for Ys in (model.predict([X[:2], X]), model.begin_update([X[:2], X])[0]):
        short = torch.tensor(X[:2])
        alone = module(*[short] * (3 if isinstance(module, nn.MultiheadAttention) else 1))
        close(Ys[0], (alone[0] if isinstance(alone, tuple) else alone).detach().numpy())


def test_a_model_that_reads_its_padding_is_refused_or_warned_of():
    with pytest.raises(ts.ShimError, match="can't pass the mask on to its LSTM"):
        ts.wrap_sequences(nn.Sequential(nn.LSTM(4, 3))).predict([X])
    with pytest.warns(UserWarning, match="changes with the other items"):
        ts.wrap_sequences(nn.Softmax(1)).initialize([X])
