import torch
from torch import nn
from torch.nn.utils import rnn

from . import channels_first, ids, items, rows, steps, tokens


class Packing(nn.Module):
    def __init__(self):
        super().__init__()
        self.gru = nn.GRU(4, 3, bidirectional=True, batch_first=True)

    def forward(self, padded, mask):
        packed = rnn.pack_padded_sequence(padded, mask.sum(1).cpu(), True, enforce_sorted=False)
        return torch.cat(self.gru(packed)[1].unbind(), 1)


def encoder():
    return nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 8, batch_first=True), 1)


def bert(family):
    import transformers

    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.AutoConfig.for_model(family, vocab_size=11, intermediate_size=8, **sizes)
    return transformers.AutoModel.from_config(config)


def convolutions():
    return nn.Sequential(nn.Conv2d(4, 6, 3, 2, 1), nn.ReLU(), nn.Conv2d(6, 2, 3, groups=2))


def pools():
    return nn.Sequential(nn.MaxPool2d(2), nn.AvgPool2d(2), nn.AdaptiveAvgPool2d(1), nn.Flatten())


def norms():
    return nn.Sequential(nn.BatchNorm2d(4), nn.GroupNorm(2, 4), nn.LayerNorm(8))


MODELS = {
    "Dense": [(lambda: nn.Sequential(nn.Linear(4, 5), nn.GELU(), nn.Linear(5, 3)), rows)],
    "Convolution": [(convolutions, channels_first)],
    "Pooling": [(pools, channels_first)],
    "Normalisation": [(norms, channels_first)],
    "Embedding": [(lambda: nn.Embedding(11, 3), ids)],
    "LSTM": [(lambda: nn.LSTM(4, 3, 2, batch_first=True, bidirectional=True), steps)],
    "GRU": [(lambda: nn.GRU(4, 3, batch_first=True), steps)],
    "Attention": [(encoder, steps)],
    "`wrap_sequences`": [
        (lambda: nn.LSTM(4, 3, bidirectional=True), items),
        (Packing, items),
        (encoder, items),
    ],
    "Hugging Face's BERT family": [
        (lambda family=family: bert(family), tokens) for family in ("bert", "roberta", "distilbert")
    ],
}
