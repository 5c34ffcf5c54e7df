import sys

import numpy
import paddle
from paddle import nn

from thinc_shims import register

SURVIVES_FORK = True
COMPILES = False

sigmoid, tanh, total = nn.functional.sigmoid, paddle.tanh, paddle.sum


def take(table, ids):
    return nn.functional.embedding(ids, table)


def where(mask, X):
    return paddle.where(mask, X, paddle.zeros_like(X))


def parameter(array, dtype="float32"):
    tensor = paddle.to_tensor(numpy.array(array, "float32")).astype(dtype)
    return paddle.base.framework.EagerParamBase.from_tensor(tensor)


class Custom(nn.Layer):
    def __init__(self, function, dtype="float32", **weights):
        super().__init__()
        self.function = function
        for name, value in weights.items():
            is_tied = isinstance(value, paddle.Tensor)
            setattr(self, name, value if is_tied else parameter(value, dtype))

    def forward(self, *args, **kwargs):
        return self.function(sys.modules[__name__], self, *args, **kwargs)


custom = Custom
variable = getattr


def weight(module, name):
    return getattr(module, name).astype("float64").numpy()


def assign(module, name, array):
    module.set_state_dict({name: array})
    module.clear_gradients()


def freeze(module, name):
    getattr(module, name).trainable = False


def dense(layers):
    modules = []
    for W, b in layers:
        linear = nn.Linear(W.shape[1], W.shape[0])
        linear.set_state_dict({"weight": W.T.copy(), "bias": b})
        modules += [linear, nn.ReLU()]
    return nn.Sequential(*modules[:-1])


class Unregistered(nn.Layer):
    def __init__(self, width=6, rate=0.0, squash=False):
        super().__init__()
        self.first = nn.Linear(4, width)
        self.norm = nn.BatchNorm1D(width)
        self.dropout = nn.Dropout(rate)
        self.last = nn.Linear(width, 3)
        self.squash = squash

    def forward(self, X):
        hidden = self.dropout(self.norm(self.first(X)))
        return self.last(paddle.tanh(hidden) if self.squash else hidden)


@register("tests.paddle_net.v1")
class Net(Unregistered):
    pass


def lazy():
    with paddle.LazyGuard():
        return Unregistered()


def statistics(net):
    return net.norm._mean.numpy()


def hold_statistics(net):
    net.norm.eval()


def embedding(table):
    layer = nn.Embedding(*table.shape, sparse=True)
    layer.weight.set_value(table)
    return layer


class Recurrent(nn.Layer):
    def __init__(self, width=3):
        super().__init__()
        self.lstm = nn.LSTM(4, 5, direction="bidirect")
        self.last = nn.Linear(10, width)

    def forward(self, padded, mask):
        hidden, _ = self.lstm(padded, sequence_length=mask.astype("int64").sum(axis=1))
        return self.last(hidden)
