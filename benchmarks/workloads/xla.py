"""Keras with XLA, on both sides."""

import functools

import thinc_shims

from . import keras

model = keras.model
wrapped = functools.partial(thinc_shims.wrap, jit_compile=True)
native_step = functools.partial(keras.native_step, jit_compile=True)
native_predict = functools.partial(keras.native_predict, jit_compile=True)
