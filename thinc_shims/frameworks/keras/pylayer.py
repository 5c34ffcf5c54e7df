"""Keras's variables as the arguments of a PyLayer, which runs in the framework under Keras."""

from typing import Any

import keras

from thinc_shims.errors import ShimError
from thinc_shims.pylayer.node import PyLayerSupport


class KerasSupport(PyLayerSupport):
    def unwrap(self, variable: Any, name: str) -> Any:
        if isinstance(variable, keras.KerasTensor):
            raise ShimError(
                f"{name}.apply got a symbolic Keras tensor. Call it in the `call` method of "
                f"a layer, or use keras.layers.Lambda({name}.apply)."
            )
        return variable.value


PYLAYER = KerasSupport()
