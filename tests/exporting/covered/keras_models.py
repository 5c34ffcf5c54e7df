import keras
from keras import layers

from . import ids, images, items, rows, steps


def sequential(shape, *inner):
    return keras.Sequential([keras.Input(shape), *inner])


def convolutions():
    first = layers.Conv2D(6, 3, 2, "same", activation="relu")
    return sequential((8, 8, 4), first, layers.DepthwiseConv2D(3))


def pools():
    inner = layers.MaxPool2D(), layers.AvgPool2D(2), layers.GlobalAveragePooling2D()
    return sequential((8, 8, 4), *inner)


def norms():
    inner = layers.BatchNormalization(), layers.GroupNormalization(2), layers.LayerNormalization()
    return sequential((8, 8, 4), *inner)


def attention():
    X = keras.Input((None, 4))
    return keras.Model(X, layers.LayerNormalization()(X + layers.MultiHeadAttention(2, 3)(X, X)))


def both_ways(kind):
    return sequential((None, 4), layers.Bidirectional(kind(3, return_sequences=True)))


MODELS = {
    "Dense": [(lambda: sequential((4,), layers.Dense(5, "gelu"), layers.Dense(3)), rows)],
    "Convolution": [(convolutions, images)],
    "Pooling": [(pools, images)],
    "Normalisation": [(norms, images)],
    "Embedding": [(lambda: layers.Embedding(11, 3), ids)],
    "LSTM": [(lambda: both_ways(layers.LSTM), steps)],
    "GRU": [(lambda: layers.GRU(3), steps)],
    "Attention": [(attention, steps)],
    "`wrap_sequences`": [
        (lambda: both_ways(layers.LSTM), items),
        (lambda: layers.GRU(3), items),
        (attention, items),
    ],
}
