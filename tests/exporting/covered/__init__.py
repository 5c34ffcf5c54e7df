"""A model of each kind that docs/exportable.md lists, and inputs of any size for it.

Each module has `MODELS`: by the row of the table, pairs of a factory and a maker of inputs.
"""

import importlib

import numpy

_random = numpy.random.default_rng(0)


def floats(*shape):
    return _random.normal(size=shape).astype("float32")


def rows(batch, length):
    return floats(batch, 4)


def steps(batch, length):
    return floats(batch, length, 4)


def images(batch, length):
    return floats(batch, 8, 8, 4)


def channels_first(batch, length):
    return floats(batch, 4, 8, 8)


def ids(batch, length):
    return _random.integers(0, 11, (batch, length))


def items(batch, length):
    return [floats(length - index % length, 4) for index in range(batch)]


def tokens(batch, length):
    mask = numpy.arange(length) < length - numpy.arange(batch)[:, None] % length
    return {"input_ids": ids(batch, length), "attention_mask": mask.astype("int64")}


def models_of(framework):
    return importlib.import_module(f"{__name__}.{framework}_models").MODELS
