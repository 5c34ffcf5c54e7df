from typing import Any

import keras
import numpy
import tensorflow as tf
from keras import layers

from thinc_shims import wrap as wrapped  # noqa: F401
from thinc_shims import xp2tensorflow

from . import DECAY, HEADS, RATE, Step, Workload


def model(workload: Workload) -> keras.Model:
    width = workload.width
    X = inputs = keras.Input(workload.shape[1:])
    for _ in range(workload.depth):
        if workload.kind == "dense":
            X = layers.Dense(width, "relu")(X)
        elif workload.kind == "lstm":
            X = layers.Bidirectional(layers.LSTM(width, return_sequences=True))(X)
        else:
            X = layers.LayerNormalization()(
                X + layers.MultiHeadAttention(HEADS, width // HEADS)(X, X)
            )
            X = layers.LayerNormalization()(
                X + layers.Dense(width)(layers.Dense(4 * width, "relu")(X))
            )
    return keras.Model(inputs, X)


def _feeder(X: Any) -> Step:
    if isinstance(X, numpy.ndarray):
        return lambda: tf.constant(X)
    tensor = xp2tensorflow(X)
    return lambda: tensor


def native_step(model: keras.Model, X: Any, jit_compile: bool = False) -> Step:
    optimizer = keras.optimizers.AdamW(RATE, weight_decay=DECAY, clipnorm=1.0)
    optimizer.build(model.trainable_variables)

    @tf.function(jit_compile=jit_compile)
    def step(X: tf.Tensor) -> tf.Tensor:
        with tf.GradientTape() as tape:
            tape.watch(X)
            Y = model(X, training=True)
        dX, *gradients = tape.gradient(Y, [X, *model.trainable_variables], Y - 1)
        optimizer.apply(gradients, model.trainable_variables)
        return dX

    feed = _feeder(X)
    return lambda: step(feed())


def native_predict(model: keras.Model, X: Any, jit_compile: bool = False) -> Step:
    call, feed = tf.function(model, jit_compile=jit_compile), _feeder(X)
    return lambda: call(feed()).numpy() if isinstance(X, numpy.ndarray) else call(feed())
