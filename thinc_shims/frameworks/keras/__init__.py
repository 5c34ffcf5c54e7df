"""Keras 3 models, on TensorFlow, PyTorch or JAX."""

import sys
from typing import Any

from thinc_shims.framework import Framework


class ThincLayer:
    """What Keras finds under the name of the hosting layer, until that class is first used."""

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Any:
        return FRAMEWORK.host.from_config(config)


def register_host() -> None:
    """Let a Keras that is imported already load the files of models that host one of ours."""
    if (saving := getattr(sys.modules.get("keras"), "saving", None)) is not None:
        saving.get_custom_objects().setdefault("thinc_shims>ThincLayer", ThincLayer)


FRAMEWORK = Framework(
    "keras",
    packages=("keras",),
    extra="tensorflow",  # Keras runs on that unless it is told otherwise.
    layer_name="tensorflow",
    import_advice=(
        "Keras can't start without {missing}. Install it, or set KERAS_BACKEND to another "
        "of tensorflow, torch and jax."
    ),
    when_imported=register_host,
    ways_in={("tf_keras", "Layer"): "Save this Keras 2 model as .h5, and open it with load_keras."},
    variable_types=(("keras", "Variable"), ("keras", "KerasTensor")),
)
