import sys

import keras
from keras import layers, ops

from thinc_shims import register

SURVIVES_FORK = keras.backend.backend() == "torch"
COMPILES = keras.backend.backend() != "torch"

sigmoid, tanh, total = ops.sigmoid, ops.tanh, ops.sum


def take(table, ids):
    return ops.take(table, ids, axis=0)


def where(mask, X):
    return ops.where(mask, X, 0.0)


class Custom(keras.Model):
    def __init__(self, function, dtype="float32", **weights):
        super().__init__(dtype=dtype)
        self.function = function
        for name, value in weights.items():
            if not isinstance(value, keras.Variable):
                value = keras.Variable(ops.cast(value, dtype), dtype=dtype)
            setattr(self, name, value)

    # Keras refuses a mix of tensors and plain values in **kwargs.
    def call(self, *args, flag=None, factor=None, **kwargs):
        kwargs |= {key: x for key, x in (("flag", flag), ("factor", factor)) if x is not None}
        return self.function(sys.modules[__name__], _Values(self), *args, **kwargs)


class _Values:
    def __init__(self, model):
        self.model = model

    def __getattr__(self, name):
        return ops.convert_to_tensor(getattr(self.model, name))


custom = Custom
variable = getattr


def weight(module, name):
    return ops.convert_to_numpy(getattr(module, name)).astype("float64")


def assign(module, name, array):
    getattr(module, name).assign(array)


def freeze(module, name):
    getattr(module, name).trainable = False


def dense(pairs):
    stack = [layers.Dense(len(b), "relu") for _, b in pairs[:-1]] + [
        layers.Dense(len(pairs[-1][1]))
    ]
    model = keras.Sequential([keras.Input((pairs[0][0].shape[1],)), *stack])
    model.set_weights([array for W, b in pairs for array in (W.T, b)])
    return model


class Unregistered(keras.Model):
    def __init__(self, width=6, rate=0.0, squash=False):
        super().__init__()
        self.first = layers.Dense(width)
        self.norm = layers.BatchNormalization(momentum=0.9)
        self.dropout = layers.Dropout(rate)
        self.last = layers.Dense(3)
        self.squash = squash

    def call(self, X):
        hidden = self.dropout(self.norm(self.first(X)))
        return self.last(ops.tanh(hidden) if self.squash else hidden)


@register("tests.keras_net.v1")
class Net(Unregistered):
    pass


lazy = Unregistered


def statistics(net):
    return ops.convert_to_numpy(net.norm.moving_mean).copy()


def hold_statistics(net):
    net.norm.trainable = False


def embedding(table):
    return layers.Embedding(*table.shape, weights=table)


class Recurrent(keras.Model):
    def __init__(self, width=3):
        super().__init__()
        self.rnn = layers.Bidirectional(layers.SimpleRNN(2, return_sequences=True))
        self.last = layers.Dense(width)

    def call(self, padded, mask=None):
        return self.last(self.rnn(padded, mask=mask))
