import paddle
import pytest
from paddle import nn

from tests.reference import close, random
from thinc_shims import wrap_sequences

ITEMS = [random(length, 4) for length in (3, 1, 5)]


class Centred(nn.Layer):
    def forward(self, padded, scale=1.0, mask=None):
        real = paddle.ones_like(padded) if mask is None else mask.unsqueeze(-1).astype("float32")
        return scale * padded - (padded * real).sum(1, keepdim=True) / real.sum(1, keepdim=True)


def encoder_layer():
    return nn.TransformerEncoderLayer(4, 2, 8, dropout=0.0)


LAYERS = {
    "lstm": lambda: nn.LSTM(4, 3, direction="bidirect"),
    "gru, time major": lambda: nn.GRU(4, 3, direction="bidirect", time_major=True),
    "simple": lambda: nn.SimpleRNN(4, 3, direction="bidirect"),
    "rnn": lambda: nn.RNN(nn.GRUCell(4, 3), is_reverse=True),
    "birnn, time major": lambda: nn.BiRNN(nn.LSTMCell(4, 3), nn.LSTMCell(4, 3), time_major=True),
    "attention": lambda: nn.MultiHeadAttention(4, 2),
    "encoder layer": encoder_layer,
    "encoder": lambda: nn.TransformerEncoder(encoder_layer(), 2),
    "one argument": lambda: nn.Linear(4, 3),
    "keyword": Centred,
    "static": lambda: paddle.jit.to_static(Centred(), full_graph=True),
}


@pytest.mark.parametrize("name", LAYERS)
def test_each_item_gets_what_paddle_gives_it_alone(name):
    layer = LAYERS[name]()
    Ys, backprop = wrap_sequences(layer).begin_update(ITEMS)
    dYs = [random(*Y.shape, seed=1) for Y in Ys]
    axis = int(getattr(layer, "time_major", False))
    for item, Y, dY, dX in zip(ITEMS, Ys, dYs, backprop(dYs), strict=True):
        alone = paddle.to_tensor(item, stop_gradient=False)
        output = layer(alone.unsqueeze(axis))
        output = (output[0] if isinstance(output, tuple) else output).squeeze(axis)
        output.backward(paddle.to_tensor(dY))
        close(Y, output.numpy())
        close(dX, alone.grad.numpy())
