import numpy


def floats(*shape):
    return numpy.random.default_rng(sum(shape)).normal(size=shape).astype("float32")


def ids(*shape):
    return numpy.random.default_rng(0).integers(0, 5, shape)


def shapes(specs):
    return [spec.shape for spec in specs]


def gradient_paths(signature):
    backward = signature.backward_signature
    return (
        list(backward.gradients_to_parameters.values()),
        list(backward.gradients_to_user_inputs.values()),
    )
