import numpy
import pytest
import tensorflow as tf
import torch
from torch import nn
from torch.nn.utils import rnn

from thinc_shims.frameworks.torch.export_rnn import as_operators

from .running import lowered


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(30, 4)
        self.conv = nn.Conv1d(4, 4, 3, padding=2, dilation=2, groups=2)
        self.lstm = nn.LSTM(4, 2, batch_first=True, bidirectional=True)
        self.gru = nn.GRU(4, 4, batch_first=True)

    def forward(self, ids, mask):
        x = self.conv(self.embed(ids).mT).mT
        x, (_, c) = self.lstm(rnn.pack_padded_sequence(x, mask.sum(1), True, enforce_sorted=False))
        x, _ = rnn.pad_packed_sequence(x, True, total_length=ids.shape[1])
        return self.gru(x)[0] + c.sum(0).repeat(1, 2)[:, None]


class Pretrained(nn.Module):
    def __init__(self, family):
        import transformers

        super().__init__()
        sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
        config = transformers.AutoConfig.for_model(family, vocab_size=30, **sizes)
        self.model = transformers.AutoModelForSequenceClassification.from_config(config)

    def forward(self, ids, mask):
        return self.model(ids, attention_mask=mask).logits


def batch(rows, steps):
    lengths = torch.tensor([steps, 2, 3, 1])[:rows, None]
    return torch.randint(3, 30, (rows, steps)), (torch.arange(steps) < lengths).long()


@pytest.mark.parametrize(
    "family",
    [None, *(pytest.param(x, marks=pytest.mark.slow) for x in ("bert", "roberta", "distilbert"))],
)
def test_a_reloaded_saved_model_has_torchs_outputs_and_gradients(family, tmp_path):
    module = (Pretrained(family) if family else Mixed()).eval()
    shapes = [dict.fromkeys((0, 1), torch.export.Dim.DYNAMIC)] * 2
    with as_operators(module):
        program = torch.export.export(module, batch(3, 7), dynamic_shapes=shapes)
    model = torch.onnx.export(program, opset_version=20, optimize=False, verbose=False).model_proto
    tf.saved_model.save(lowered(model), tmp_path)
    loaded = tf.saved_model.load(tmp_path)
    for X in (batch(4, 5), batch(1, 1)):
        with tf.GradientTape() as tape:
            (y,) = loaded.run(*(x.numpy() for x in X))
            loss = tf.reduce_sum(tf.sin(y))
        found = tape.gradient(loss, dict(loaded.weights))
        module.zero_grad()
        expected = module(*X)
        expected.sin().sum().backward()
        numpy.testing.assert_allclose(y, expected.detach(), 1e-4, 1e-5)
        for path, weight in module.named_parameters():
            gradient = tf.convert_to_tensor(found[path])
            numpy.testing.assert_allclose(gradient, weight.grad, 1e-3, 1e-4, err_msg=path)
