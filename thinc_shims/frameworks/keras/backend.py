"""The part of a backend that knows Keras, whichever framework runs under it."""

import contextlib
import functools
import operator
from abc import abstractmethod
from collections.abc import Collection, Hashable
from typing import Any

import keras
import numpy
from thinc.types import ArgsKwargs

from thinc_shims.arrays import check_integers, is_float
from thinc_shims.backend import modes
from thinc_shims.backend.builtin import BuiltinBackend, Mode
from thinc_shims.backend.contract import Variable
from thinc_shims.backend.hooks import Undo
from thinc_shims.backend.pickling import Picklable
from thinc_shims.backend.tensors import copied_tensors, forms_of
from thinc_shims.errors import ShimError
from thinc_shims.framework import passes_through
from thinc_shims.interrupts import interruptible
from thinc_shims.strings import STRING, DeclaredShape, dtype_name, dtype_named, filled

from . import _compat, calling, freezing, masks, members, preprocessing
from .contents import Contents
from .files import load_h5
from .from_config import from_config
from .loading import KerasHooks
from .pickling import KerasRules
from .to_config import to_config, undescribed_layer

_dtype_of, _constraint_of = operator.itemgetter(1), operator.attrgetter("constraint")


@functools.cache
def _is_float(dtype: Any) -> bool:
    return "float" in str(dtype)


class KerasModel(BuiltinBackend):
    """The base of the three backends for a Keras model or layer."""

    name = "keras"
    outputs_with_inputs = False
    passes_masks = True
    rules = KerasRules()

    _contents: Contents | None = None
    _has_run = False

    @classmethod
    def accepts(cls, module: Any) -> bool:
        return isinstance(module, keras.Layer)

    @property
    def contents(self) -> Contents:
        if self._contents is None or not (self.is_checked or self._contents.is_current()):
            self._contents = Contents(self.module)
        return self._contents

    def layers(self) -> list[keras.Layer]:
        return self.contents.layers

    def variables(self) -> tuple[Variable, ...]:
        return self.contents.variables(self.is_checked)

    def check_for_inputs(self) -> None:
        """Do nothing, even on torch: its types come from its policy."""

    def settings(self) -> Hashable:
        return self.contents.settings()

    def input_dtype(self, dtype: numpy.dtype) -> numpy.dtype:
        if is_float(dtype) and self.module.variable_dtype == "float64":
            return numpy.dtype("float64")
        return super().input_dtype(dtype)

    def check_inputs(self, inputs: ArgsKwargs, mode: Mode) -> None:
        """Refuse values that an `Input` would corrupt, or fail to convert to its own type."""
        if all(map(_is_float, map(_dtype_of, forms_of(self, inputs)))):
            return
        for tensor, slot in calling.declared_for(self.module, inputs, mode):
            if not self.is_tensor(tensor):
                continue
            array, dtype = self.to_array(tensor), dtype_named(slot.dtype)
            if (array.dtype == STRING) != (dtype == STRING):
                raise ShimError(
                    f"Input {slot.name!r} takes {slot.dtype}, but got {dtype_name(array.dtype)}. "
                    "Convert the array, or give the Input that dtype."
                )
            check_integers(array, dtype, f"Input {slot.name!r}")

    def string_inputs(self) -> list[DeclaredShape]:
        if slots := calling.declared(self.module):
            return [slot.shape for slot in slots if slot.dtype == "string"]
        first = self.module
        while isinstance(first, keras.Sequential) and first.layers:
            first = first.layers[0]
        is_lookup = isinstance(first, keras.layers.StringLookup) and not first.invert
        return [None] if is_lookup or isinstance(first, keras.layers.TextVectorization) else []

    def call(self, inputs: ArgsKwargs, mode: Mode) -> tuple[Any, Any]:
        training, self.is_checked = mode.training, False
        try:
            if mode.masked:
                outputs = masks.call(self.module, inputs.args[0], inputs.args[1], training)
            else:
                args, kwargs = calling.arguments(self.module, inputs, mode)
                with interruptible():
                    outputs = self.module(*args, **{"training": training, **kwargs})
            losses = self.module.losses if training else []
        finally:
            self.clear_losses()
        totals = [keras.ops.sum(keras.ops.cast(loss, "float32")) for loss in losses]
        return outputs, sum(totals[1:], totals[0]) if totals else None

    def clear_losses(self) -> None:
        """Drop the losses that the last call added, which may be tensors of a finished graph."""
        _compat.clear_losses(self.module)

    def constraint(self, handle: keras.Variable) -> Any:
        return handle.constraint

    def changed(self, handles: Collection[keras.Variable]) -> None:
        if any(map(_constraint_of, handles)):
            self.apply_constraints(handles)

    def evaluating_layers(self) -> list[int]:
        return modes.evaluating(self.layers())  # On torch, each layer has torch's flag.

    # Dropout

    def set_dropout(self, rate: float) -> None:
        for layer, attribute in self.contents.dropouts:
            if getattr(layer, attribute) == rate:
                continue
            # Layers that were made with a rate of zero have no random state.
            if attribute == "rate" and not hasattr(layer, "seed_generator"):
                _compat.add_seed_generator(layer)
            if isinstance(layer, keras.layers.MultiHeadAttention):
                _compat.set_attention_rate(layer, rate)
            else:
                setattr(layer, attribute, rate)

    def reseed(self, generator: numpy.random.Generator) -> None:
        super().reseed(generator)
        # An initializer draws its seed when it is made, so copies would build equal weights.
        for value in (
            x for layer in self.layers() if not layer.built for x in vars(layer).values()
        ):
            if isinstance(value, keras.Initializer) and _drew_its_seed(value):
                value.seed = int(generator.integers(1, 2**30))
        for _, variable, kind in self.variables():
            if kind == "rng":
                self.write(variable, numpy.array([generator.integers(2**30), 0], variable.dtype))

    # Building and saving

    def is_lazy(self) -> bool:
        # A layer that the model never calls stays unbuilt for good.
        if not self._has_run:
            self._has_run = not self._unbuilt()
        return not self._has_run

    def _unbuilt(self) -> list[keras.Layer]:
        # A lookup makes no variables, and the one in a TextVectorization is never built.
        return [
            x for x in self.layers() if not x.built and not isinstance(x, preprocessing.LOOKUPS)
        ]

    def awaits_weights(self) -> bool:
        empty = (keras.Layer.build, keras.Model.build)
        unbuilt = self._unbuilt() if self.is_lazy() else []
        return any(type(layer).build not in empty for layer in unbuilt)

    def build_on(self, inputs: ArgsKwargs, mode: Mode) -> None:
        # This makes a real call, because build(shape) on a subclass may make no weights.
        stateful = [x for x in self.layers() if not x.built and getattr(x, "stateful", False)]
        self.call(copied_tensors(self, inputs), mode)
        self.check_inputs(inputs, mode)
        if self._unbuilt():
            # Some may run only in training. This scope discards what that does to the statistics.
            try:
                with keras.StatelessScope():
                    self.call(copied_tensors(self, inputs), Mode(True, mode.masked))
            except Exception as error:
                if passes_through(error):
                    raise
        for layer in stateful:
            layer.reset_state()
        self._has_run = True

    def needs_example(self) -> bool:
        slots = calling.declared(self.module)
        # A Sequential without an Input takes the whole shape of its first batch for one.
        return not slots or slots[0].shape[:1] != (None,)

    def example(self) -> ArgsKwargs | None:
        if hasattr(self.module, "eg_x"):
            return ArgsKwargs((self.module.eg_x,), {})
        slots = calling.declared(self.module)
        if slots:
            shapes = [(slot.shape, slot.dtype) for slot in slots]
        else:
            shape = (self.module.get_build_config() or {}).get("input_shape")
            is_shape = isinstance(shape, tuple) and all(isinstance(n, int | None) for n in shape)
            shapes = [(shape, "float32")] if is_shape else []
        # Other open axes may have a least size, or be an unknown width.
        if not shapes or any(None in shape[1:] for shape, _ in shapes):
            return None
        if not self.takes_strings and any(dtype == "string" for _, dtype in shapes):
            return None
        arrays = [filled([n or 2 for n in shape], 0, dtype_named(x)) for shape, x in shapes]
        structure = calling.input_structure(self.module)
        given = arrays[0] if structure is None else keras.tree.pack_sequence_as(structure, arrays)
        return ArgsKwargs((given,), {})

    def set_frozen(self, handles: Collection[keras.Variable], frozen: bool) -> None:
        freezing.set_frozen(self.module, self.variables(), handles, frozen)

    def state_hooks(self) -> KerasHooks:
        return KerasHooks(self)

    @abstractmethod
    def loading(self) -> contextlib.AbstractContextManager[Any]:
        """Prepare for the layers' own loading code, which outdates what has been compiled."""

    def keep_tensor(self, obj: Any) -> Undo | None:
        """Return how to undo changes to `obj`, if it is a tensor of the framework under Keras."""
        return None

    def extra_state(self) -> dict[str, Any] | None:
        return preprocessing.state(self.layers()) or None

    def set_extra_state(self, state: dict[str, Any]) -> None:
        preprocessing.set_state(self.layers(), state)

    def optional_state(self) -> list[str]:
        return preprocessing.added_later(self.layers())

    def loaded(self) -> None:
        preprocessing.refresh(self.layers())

    def architecture(self) -> dict[str, Any] | None:
        if (config := to_config(self.module)) is not None:
            return {"kind": "keras", "config": config}
        # This is how Thinc names a factory that is registered in keras_model_fns.
        name = getattr(self.module, "catalogue_name", None)
        if name is None or hasattr(self.module, "eg_args"):
            return None
        return {"kind": "recipe", "name": name, "args": [], "kwargs": {}}

    def obstacle_to_rebuilding(self) -> str | None:
        return undescribed_layer(self.module)

    @classmethod
    def rebuild(cls, architecture: dict[str, Any]) -> Any:
        if architecture["kind"] == "h5":
            return load_h5(architecture["data"])
        return from_config(architecture["config"])

    def packages(self) -> set[str]:
        return {"keras", keras.backend.backend()}

    def summary(self) -> str:
        lines = [f"{type(self.module).__name__} {self.module.name!r}"]
        for layer in members.flatten(self.module, recursive=False)[1:]:
            size = f"{layer.count_params():,} params" if layer.built else "not built"
            lines.append(f"  {layer.name} ({type(layer).__name__}): {size}")
        return "\n".join(lines)

    def __getstate__(self) -> dict[str, Any]:
        return {"module": Picklable(self.module, self.rules), "_has_run": self._has_run}

    def __setstate__(self, state: dict[str, Any]) -> None:
        type(self).__init__(self, state["module"])
        self._has_run = state["_has_run"]


def _drew_its_seed(initializer: keras.Initializer) -> bool:
    """Tell whether an initializer has a seed that the user didn't give it."""
    has_seed = isinstance(getattr(initializer, "seed", None), int)
    return has_seed and initializer.get_config().get("seed", 0) is None
