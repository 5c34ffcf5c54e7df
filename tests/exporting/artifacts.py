"""Running what was exported with its own runtime, and comparing it with the live model."""

import numpy
import onnx
import onnxruntime

from thinc_shims import export, pytree

FORMATS = ("saved_model", "onnx")
UNSEEN = ((7, 11), (1, 1), (4, 2))


def load(path):
    """A function from inputs by name to outputs by name."""
    if path.is_file():
        onnx.checker.check_model(path, full_check=True)
        session = onnxruntime.InferenceSession(path)
        names = [each.name for each in session.get_outputs()]
        return lambda inputs: dict(zip(names, session.run(None, inputs), strict=True))
    import tensorflow as tf

    loaded = tf.saved_model.load(str(path))
    return lambda inputs: {
        name: value.numpy()
        for name, value in loaded.signatures["serving_default"](**inputs).items()
    }


def padded(items):
    data = numpy.zeros((len(items), max(map(len, items)), *items[0].shape[1:]), items[0].dtype)
    mask = numpy.zeros(data.shape[:2], bool)
    for row, item in enumerate(items):
        data[row, : len(item)], mask[row, : len(item)] = item, True
    return [data, mask]


def arrays_in(obj):
    return pytree.leaves(obj, lambda leaf: isinstance(leaf, numpy.ndarray))


def assert_exports(model, make_inputs, folder, format, shapes=UNSEEN):
    path = folder / format
    signature = export(model, path, make_inputs(2, 3), format)
    run = load(path)
    for shape in shapes:
        X = make_inputs(*shape)
        Y = model.predict(X)
        inputs = padded(X) if isinstance(X, list) else arrays_in(X)
        expected = padded(Y)[:1] if isinstance(Y, list) else arrays_in(Y)
        found = run(dict(zip(signature.user_inputs, inputs, strict=True)))
        for name, wanted in zip(signature.user_outputs, expected, strict=True):
            assert found[name].shape == wanted.shape
            numpy.testing.assert_allclose(found[name], wanted, rtol=0, atol=1e-4)
    return path
