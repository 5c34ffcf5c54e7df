"""The package's entry points, with the model on the device that `--device` names.

On a GPU the layer takes and gives CuPy arrays. They cross to NumPy here, where the references are.
"""

import os

import numpy
from thinc.api import use_ops
from thinc.util import is_xp_array

import thinc_shims
from thinc_shims import arrays, pytree
from thinc_shims.layers import sequences, wrapper

ON_GPU = os.environ.get("THINC_SHIMS_TEST_DEVICE") == "gpu"


def on(xp, obj):
    def convert(leaf):
        if hasattr(leaf, "lengths"):
            return type(leaf)(*[on(xp, getattr(leaf, name)) for name in _fields(leaf)])
        if type(leaf) is numpy.ndarray and (
            leaf.dtype.kind not in "biuf" or leaf.dtype.byteorder == ">"
        ):
            return leaf  # CuPy has no such type.
        if isinstance(leaf, numpy.ma.MaskedArray) or not is_xp_array(leaf):
            return leaf
        return arrays.on(xp, leaf)

    return pytree.map_leaves(convert, obj)


def _fields(batch):
    is_padded = hasattr(batch, "indices")
    return ("data", "size_at_t", "lengths", "indices") if is_padded else ("dataXd", "lengths")


def _through_host(forward, model, X, is_train):
    Y, backprop = forward(model, on(model.ops.xp, X), is_train)
    return on(numpy, Y), lambda dY: on(numpy, backprop(on(model.ops.xp, dY)))


def _forward(model, X, is_train):
    return _through_host(wrapper.forward, model, X, is_train)


def _forward_sequences(model, X, is_train):
    return _through_host(sequences.forward, model, X, is_train)


def _placed(make, forward):
    def placed(module, **options):
        with use_ops("cupy"):
            model = make(module, **options)
        assert module is None or model.shims[0].backend.gpu_id == 0
        model.replace_callbacks(forward, init=model.init)
        return model

    return placed if ON_GPU else make


wrap = _placed(thinc_shims.wrap, _forward)
wrap_sequences = _placed(thinc_shims.wrap_sequences, _forward_sequences)


def parameters(model):
    return on(numpy, thinc_shims.parameters(model))


def gradients(model):
    return on(numpy, thinc_shims.gradients(model))


def there_and_back(model):
    model.to_cpu()
    if ON_GPU:
        model.to_gpu(0)
