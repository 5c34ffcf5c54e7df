"""Keras 3 models, on TensorFlow, PyTorch or JAX."""

from thinc_shims.framework import Framework

FRAMEWORK = Framework(
    "keras",
    packages=("keras",),
    extra="tensorflow",  # Keras runs on that unless it is told otherwise.
    layer_name="tensorflow",
    import_advice=(
        "Keras can't start without {missing}. Install it, or set KERAS_BACKEND to another "
        "of tensorflow, torch and jax."
    ),
    variable_types=(("keras", "Variable"), ("keras", "KerasTensor")),
)
