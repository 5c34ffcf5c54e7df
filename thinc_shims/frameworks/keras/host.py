"""A Thinc model as a Keras layer, on any of Keras's three backends."""

import re
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

import keras
import numpy

from thinc_shims.arrays import Array, aligned_copy, on
from thinc_shims.errors import ShimError
from thinc_shims.hosting.calls import HostCall
from thinc_shims.hosting.guest import Guest
from thinc_shims.hosting.host import Host, HostedCall, make_host
from thinc_shims.hosting.ownership import constraint_of
from thinc_shims.hosting.shapes import ArraySpec
from thinc_shims.interrupts import uninterrupted
from thinc_shims.tree import Weight

from . import _compat, host_config
from .runtime import BELOW

_ASSET = "model.h5"
_BACKEND = BELOW.name
_bridge = BELOW.module("host")
_run: HostedCall = _bridge.run


def _unchanged(variable: keras.Variable) -> Any:
    return variable.value


class _Constraint(keras.constraints.Constraint):
    """A function of a variable as a constraint, since older versions of Keras take no other."""

    def __init__(self, function: Any) -> None:
        self.function = function

    def __call__(self, variable: keras.Variable) -> Any:
        return self.function(variable)


def _constraint(weight: Any) -> Any:
    """Return a weight's constraint as a function of a Keras variable, or None."""
    constraint = constraint_of(weight)
    if constraint is None or weight.holder.runtime.name == BELOW.runtime.name:
        return constraint
    backend = weight.holder.backend

    def on_array(array: Array) -> Array:
        return aligned_copy(backend.to_array(constraint(backend.to_tensor(aligned_copy(array)))))

    return lambda variable: _bridge.mapped(on_array, variable.value)


class _Variable(keras.Variable):
    """A variable that tells the Thinc model of each new value.

    TensorFlow and JAX put such a value in new memory.
    """

    def assign_and_follow(self, value: Any) -> None:
        _compat.plain_assign(self, value)
        store = _stores.get(id(self))
        ownership = None if store is None else store.guest.ownership
        if store is None or ownership is None:
            return
        if _BACKEND != "tensorflow" or _bridge.tf.executing_eagerly():
            ownership.follow([store.positions[id(self)]], overrule=True)
        elif self.trainable and store.is_last_trainable(self):
            # An optimizer assigns each weight its constrained value, in order, after a step.
            values = [_compat.hosted_value(x) for x in store.variables if x.trainable]
            _bridge.after_assignment(ownership.follow, values)


_compat.override_assignment(_Variable, _Variable.assign_and_follow)


# The keys are the ids of variables. An attribute would go along with each copy of a variable.
_stores: WeakValueDictionary[int, "_Variables"] = WeakValueDictionary()


class _Variables:
    """The store through which the Thinc model reads and replaces a host's variables."""

    applies_constraints = True

    def __init__(self, guest: Guest, variables: list[_Variable]) -> None:
        _compat.require_hosting(variables)
        self.guest, self.variables = guest, variables
        self.positions = {id(variable): index for index, variable in enumerate(variables)}
        _stores.update(dict.fromkeys(self.positions, self))

    def is_last_trainable(self, variable: _Variable) -> bool:
        later = range(self.positions[id(variable)] + 1, len(self.variables))
        return not any(self.variables[index].trainable for index in later)

    def get(self, index: int) -> Array | None:
        value = _compat.hosted_value(self.variables[index])  # It is None during `fit` on JAX.
        return None if value is None else _bridge.view(value)

    def put(self, index: int, array: Array) -> None:
        variable = self.variables[index]
        if _BACKEND == "jax":
            variable.assign_and_follow(keras.ops.convert_to_tensor(on(numpy, array)))
        else:
            _bridge.rebind(_compat.hosted_value(variable), array)


@keras.saving.register_keras_serializable("thinc_shims")
class ThincLayer(Host, keras.Layer):
    """The Keras layer that `as_keras` makes."""

    _is_rebuilt = False

    def __init__(self, guest: Guest, **options: Any) -> None:
        super().__init__(**{**options, "autocast": False})
        self._guest = guest
        # XLA can't call Python from TensorFlow, though it can from JAX.
        self.supports_jit = _BACKEND != "tensorflow"
        _compat.allow_plain_arguments(self)
        self._hosted = [self._variable(weight) for weight in guest.weights]
        if not guest.host_owns:
            self._hosted = [self.add_weight((), "zeros", "float32", name="anchor")]
        self.built = True
        self._joined()

    def _variable(self, weight: Weight) -> _Variable:
        array = aligned_copy(on(numpy, weight.read()))
        tensor = keras.ops.convert_to_tensor(array, None if _BACKEND == "jax" else array.dtype.name)
        with keras.name_scope(self.name, caller=self):
            variable = _Variable(
                lambda *_, **__: tensor,
                array.shape,
                keras.backend.standardize_dtype(tensor.dtype),
                trainable=weight.kind == "trainable",
                autocast=False,
                name=re.sub(r"[/.]", "-", weight.path),  # Keras refuses one, and torch the other.
            )
        constraint = _constraint(weight)
        if isinstance(constraint, keras.constraints.Constraint):
            variable.constraint = constraint
        # Without one, an optimizer on TensorFlow bypasses `assign`.
        elif constraint is not None or _BACKEND == "tensorflow":
            variable.constraint = _Constraint(constraint or _unchanged)
        _compat.track_variable(self, variable)
        return variable

    def _store(self) -> _Variables:
        return _Variables(self._guest, list(self._hosted))

    def call(self, *args: Any, training: bool | None = None, **kwargs: Any) -> Any:
        guest, variables = self._joined(), self._hosted
        # As with Keras's own BatchNormalization, a frozen layer keeps its statistics.
        training = bool(training) and self.trainable
        values = [variable.value for variable in variables]
        trainable = [variable.trainable and self.trainable for variable in variables]
        outputs, state = _run(guest, args, kwargs, values, training, trainable)
        if state:
            with uninterrupted():
                for index, value in state.items():
                    variables[index].assign(value)
        return outputs

    def compute_output_spec(self, *args: Any, training: Any = None, **kwargs: Any) -> Any:
        def is_tensor(obj: Any) -> bool:
            return isinstance(obj, keras.KerasTensor) or _bridge.is_tensor(obj)

        call, inputs = HostCall.of(args, kwargs, is_tensor, False)
        specs = [
            ArraySpec(tuple(x.shape), numpy.dtype(keras.backend.standardize_dtype(x.dtype)))
            for x in inputs
        ]
        promised = self._joined().output_specs(call, specs)
        return promised.treedef.unflatten(
            [keras.KerasTensor(x.shape, x.dtype.name) for x in promised.specs]
        )

    def compute_output_shape(self, input_shape: Any) -> Any:
        inputs = keras.tree.map_shape_structure(keras.KerasTensor, input_shape)
        return keras.tree.map_structure(lambda x: x.shape, self.compute_output_spec(inputs))

    # Saving

    def get_config(self) -> dict[str, Any]:
        owner = "host" if self._guest.host_owns else "thinc"
        config = {"name": self.name, "trainable": self.trainable, "owner": owner}
        model = host_config.describe(self._joined())
        return config if model is None else {**config, "model": model}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "ThincLayer":
        layer: Any = keras.saving.get_registered_object(config["name"])
        if not isinstance(layer, ThincLayer):
            if "model" not in config:
                raise ShimError(
                    f"The layer {config['name']!r} hosts a Thinc model that can't fill an empty "
                    f"slot. Pass custom_objects={{{config['name']!r}: as_keras(model)}}."
                )
            model, output_shape = host_config.rebuild(config["model"])
            layer = make_host(cls, model, config["owner"], output_shape, name=config["name"])
            layer._is_rebuilt = True
        layer.name, layer.trainable = config["name"], config["trainable"]
        return layer

    def load_own_variables(self, store: Any) -> None:
        super().load_own_variables(store)
        for shim in self._guest.shims if self._guest.host_owns else ():
            shim.weights.backend.loaded()

    def save_assets(self, folder: str) -> None:
        """Save the model itself where its variables in this layer are not all of its state."""
        guest = self._joined()
        is_whole = guest.host_owns and not any(
            shim.weights.internals.state_hooks().are_needed(None) for shim in guest.shims
        )
        if not is_whole and host_config.describe(guest) is not None:
            guest.shims[0].to_disk(Path(folder, _ASSET))

    def load_assets(self, folder: str | None) -> None:
        # A model that the caller gave has the state that the caller wants.
        if self._is_rebuilt and folder is not None and Path(folder, _ASSET).exists():
            self._guest.shims[0].from_disk(Path(folder, _ASSET))


HOST = ThincLayer
