"""Holding an export against the live model at many widths."""

import numpy
from thinc.api import Model

from thinc_shims import export, signature, wrap

from .artifacts import arrays_in, load

# At the larger ones, a scale of 0.7 or a width of 14 rounds otherwise in one formula than another.
WIDTHS = (*range(1, 24), 26, 39, 49, 62, 90, 110)


def images(width, axis=3):
    shape = (2, 2, 8, width) if axis == 3 else (2, 8, width, 2)
    return numpy.random.default_rng(width).normal(size=shape).astype("float32")


def assert_right_at_all_widths(layer, path, widths=WIDTHS, axis=3):
    """Export with a dynamic batch and width, which no fallback may fix, and compare."""
    X = images(20, axis)
    model = (layer if isinstance(layer, Model) else wrap(layer)).initialize(X)
    dims = [None if index in (0, axis) else size for index, size in enumerate(X.shape)]
    found = export(model, path, X, signature=signature(model, X, dims=tuple(dims)))
    run = load(path)
    for width in widths:
        X = images(width, axis)
        outputs = run({found.user_inputs[0]: X})
        for name, wanted in zip(found.user_outputs, arrays_in(model.predict(X)), strict=True):
            message = f"{name} at width {width}"
            assert outputs[name].shape == wanted.shape, message
            numpy.testing.assert_allclose(outputs[name], wanted, 1e-5, 1e-4, err_msg=message)
