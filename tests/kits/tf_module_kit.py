import sys

import tensorflow as tf

from thinc_shims import register

SURVIVES_FORK = False
COMPILES = True

LACKS = {
    "freezing": "a tf.Variable is trainable or not from its creation",
    "dropout rate": "tf.nn.dropout keeps no rate that could be set",
}

sigmoid, tanh, total, take = tf.sigmoid, tf.tanh, tf.reduce_sum, tf.gather


def where(mask, X):
    return tf.where(mask, X, 0.0)


class Custom(tf.Module):
    def __init__(self, function, dtype="float32", **weights):
        super().__init__()
        self.function = function
        for name, value in weights.items():
            if not isinstance(value, tf.Variable):
                value = tf.Variable(tf.cast(value, dtype))
            setattr(self, name, value)

    def __call__(self, *args, **kwargs):
        return self.function(sys.modules[__name__], self, *args, **kwargs)


custom = Custom
variable = getattr


def weight(module, name):
    return getattr(module, name).numpy().astype("float64")


def assign(module, name, array):
    getattr(module, name).assign(array)


class Stack(tf.Module):
    def __init__(self, pairs):
        super().__init__()
        self.layers = [{"W": tf.Variable(W.T), "b": tf.Variable(b)} for W, b in pairs]

    @tf.function(autograph=False)
    def __call__(self, X):
        for index, layer in enumerate(self.layers):
            X = (tf.nn.relu(X) if index else X) @ layer["W"] + layer["b"]
        return X


dense = Stack


class Dense(tf.Module):
    def __init__(self, nO, nI=None):
        super().__init__()
        self.b = tf.Variable(tf.zeros(nO))
        self.W = None if nI is None else self.kernel(nI)

    def kernel(self, nI):
        return tf.Variable(tf.random.normal((nI, self.b.shape[0])) / nI**0.5)

    def __call__(self, X):
        if self.W is None:
            self.W = self.kernel(X.shape[-1])
        return X @ self.W + self.b


class BatchNorm(tf.Module):
    def __init__(self, width):
        super().__init__()
        self.scale, self.offset = tf.Variable(tf.ones(width)), tf.Variable(tf.zeros(width))
        self.mean = tf.Variable(tf.zeros(width), trainable=False)
        self.variance = tf.Variable(tf.ones(width), trainable=False)
        self.held = False

    def __call__(self, X, training):
        mean, variance = self.mean, self.variance
        if training and not self.held:
            mean, variance = tf.nn.moments(X, [0])
            self.mean.assign(0.9 * self.mean + 0.1 * mean)
            self.variance.assign(0.9 * self.variance + 0.1 * variance)
        return tf.nn.batch_normalization(X, mean, variance, self.offset, self.scale, 1e-5)


class Unregistered(tf.Module):
    def __init__(self, width=6, rate=0.0, squash=False, nI=4):
        super().__init__()
        self.first, self.norm, self.last = Dense(width, nI), BatchNorm(width), Dense(3, width)
        self.rate, self.squash = rate, squash

    def __call__(self, X, training=False):
        hidden = self.norm(self.first(X), training)
        hidden = tf.nn.dropout(hidden, self.rate) if training else hidden
        return self.last(tf.tanh(hidden) if self.squash else hidden)


@register("tests.tf_module_net.v1")
class Net(Unregistered):
    pass


def lazy():
    return Unregistered(nI=None)


def statistics(net):
    return net.norm.mean.numpy()


def hold_statistics(net):
    net.norm.held = True


def _look_up(F, w, ids):
    return tf.nn.embedding_lookup(w.table, ids)


def embedding(table):
    return Custom(_look_up, table=table)
