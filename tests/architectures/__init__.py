"""Real architectures from their own libraries, built small with random weights.

Each module has `MODELS`, by their names in docs/architectures.md, and `reference`. An entry
returns a new model and a batch for it. `reference(model, X)` runs the model in its framework
alone. It returns the first output in inference mode, and a function from its gradient to the
weights', by our paths, in a training pass. That function leaves the model's state, and the random
state that its next pass will draw from, as it found them.
"""

import importlib

import numpy

LIBRARIES = {
    "transformers": "torch_models",
    "peft": "torch_models",
    "Keras": "keras_models",
    "Flax": "jax_models",
    "Equinox": "jax_models",
    "Haiku": "jax_models",
    "paddle.vision": "paddle_models",
}


def module_of(library):
    return importlib.import_module(f"{__name__}.{LIBRARIES[library]}")


def floats(*shape):
    return numpy.random.default_rng(0).normal(size=shape).astype("float32")


def ids(*shape):
    return numpy.random.default_rng(0).integers(3, 50, shape)
