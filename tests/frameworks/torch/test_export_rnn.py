"""Recurrent layers export as operators, while no other layer or thread notices."""

from concurrent.futures import ThreadPoolExecutor

import onnx
import pytest
import torch
from torch import nn
from torch.nn.utils import rnn

from tests.exporting.artifacts import assert_exports
from tests.exporting.covered import steps
from thinc_shims import wrap
from thinc_shims.frameworks.torch.export_rnn import as_operators

X = torch.randn(2, 5, 4)


class Doubled(nn.LSTM):
    def forward(self, X):
        return 2 * super().forward(X)[0]


class Listed(nn.Module):
    """Its second layer is no registered submodule, like those of a Keras `Sequential`."""

    def __init__(self):
        super().__init__()
        self.first = Doubled(4, 3, batch_first=True)
        self.rest = [nn.GRU(3, 2, bias=False, batch_first=True).requires_grad_(False)]

    def forward(self, X):
        return self.rest[0](self.first(X))[0]


def test_a_subclass_and_a_layer_in_a_list_export_for_any_length(tmp_path):
    module = Listed()
    path = assert_exports(wrap(module), steps, tmp_path, "onnx")
    assert {"LSTM", "GRU"} <= {node.op_type for node in onnx.load(path).graph.node}
    assert type(module.first) is Doubled and type(module.rest[0]) is nn.GRU


def run_packed(layer):
    packed = rnn.pack_padded_sequence(X, [5, 2], batch_first=True)
    return packed.data, rnn.pad_packed_sequence(layer(packed)[0])[0], layer(X)[0]


def assert_equal(found, expected):
    assert all(torch.equal(*pair) for pair in zip(found, expected, strict=True))


def test_another_threads_lstm_is_unaffected():
    other = nn.LSTM(4, 3, batch_first=True)
    expected = run_packed(other)
    with as_operators(nn.LSTM(4, 3)), ThreadPoolExecutor(1) as pool:
        assert rnn.pack_padded_sequence(X, [5, 2], batch_first=True).data.shape == (5, 2, 4)
        assert_equal(pool.submit(run_packed, other).result(), expected)


def test_a_failed_export_leaves_the_layer_and_packing_as_they_were():
    layer = nn.LSTM(4, 3, batch_first=True)
    expected = run_packed(layer)
    with pytest.raises(ZeroDivisionError), as_operators(layer):
        raise ZeroDivisionError
    assert type(layer) is nn.LSTM
    assert_equal(run_packed(layer), expected)
