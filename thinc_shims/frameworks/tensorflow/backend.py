"""The backend for a `tf.Module`, with any Keras layers that it holds."""

import inspect
import operator
import sys
from collections.abc import Collection, Hashable, Iterator
from typing import Any

import numpy
import tensorflow as tf
from thinc.types import ArgsKwargs

from thinc_shims.arrays import FLOAT32, is_float
from thinc_shims.backend.builtin import Mode
from thinc_shims.backend.contract import Kind, Variable
from thinc_shims.backend.effects import is_state, undone
from thinc_shims.backend.lookup import backend_named
from thinc_shims.backend.pickling import Picklable
from thinc_shims.errors import ShimError
from thinc_shims.interrupts import interruptible
from thinc_shims.strings import DeclaredShape

from . import _compat, kinds, masks, runner
from .loading import ModuleHooks
from .members import PLAIN, is_keras, is_variable, members
from .pickling import ModuleRules
from .rng import TracedRng
from .runner import OnTensorFlow
from .saved_function import FLAGS


class ModuleBackend(OnTensorFlow):
    name = "tensorflow"
    passes_masks = True

    def __init__(self, module: Any) -> None:
        super().__init__(module)
        self._has_run = False
        self._keras: dict[int, Any] = {}
        self.traced_rng = TracedRng()
        self._untrained: kinds.Untrained = {}
        self._held: list[Any] = []  # The variables among which those were found.
        # A tf.Variable's own flag can't be changed, so this has the kinds that were set, by path.
        self._chosen: dict[str, Kind] = {}

    @classmethod
    def accepts(cls, module: Any) -> bool:
        return isinstance(module, tf.Module)

    def declared_specs(self) -> list[Any]:
        """List the specs that the model's function was given, and any plain values among them."""
        return tf.nest.flatten(getattr(self.module.__call__, "input_signature", None))

    def string_inputs(self) -> list[DeclaredShape]:
        specs = [x for x in self.declared_specs() if getattr(x, "dtype", None) == tf.string]
        return [None if x.shape.rank is None else x.shape.as_list() for x in specs]

    # Variables

    def variables(self) -> Iterator[Variable]:
        found = [(path, x) for path, x in members(self.module) if not isinstance(x, PLAIN)]
        held = [item for _, item in found]
        is_same = len(held) == len(self._held) and all(map(operator.is_, held, self._held))
        if not is_same or kinds.chooses_its_weights(self.module):
            try:
                self._untrained, self._held = kinds.untrained_in(self.module), held
            except AttributeError:  # Its own list may name what the first call will make.
                if self._has_run:
                    raise
        for path, item in found:
            if is_variable(item):
                yield (
                    path,
                    item,
                    self._chosen.get(path) or kinds.kind_of(path, item, self._untrained),
                )
            else:
                for inner, handle, kind in self._backend_of(item).variables():
                    if kind == "trainable" and id(handle) in self._untrained:
                        kind = "frozen"
                    yield f"{path}.{inner}", handle, kind

    def set_frozen(self, handles: Collection[Any], frozen: bool) -> None:
        chosen = set(map(id, handles))
        kind: Kind = "frozen" if frozen else "trainable"
        self._chosen.update({path: kind for path, x, _ in self.variables() if id(x) in chosen})
        for layer in self._outer_layers():
            if inside := [x for _, x, _ in layer.variables() if id(x) in chosen]:
                layer.set_frozen(inside, frozen)

    def variable_of(self, handle: Any) -> tf.Variable:
        if isinstance(handle, tf.Variable):
            return handle
        # Any Keras layer's backend can unwrap any Keras variable, but the module may hold none.
        if not self._keras:
            self._backend_of(sys.modules["keras"].layers.Identity(name=handle.name))
        return next(iter(self._keras.values())).variable_of(handle)

    def _backend_of(self, layer: Any) -> Any:
        if id(layer) not in self._keras:
            backend: Any = backend_named("keras")
            if not issubclass(backend, OnTensorFlow):
                raise ShimError(
                    f"The module holds the Keras layer {layer.name!r}, but Keras doesn't run on "
                    "TensorFlow here. Set KERAS_BACKEND=tensorflow."
                )
            self._keras[id(layer)] = backend(layer)
        return self._keras[id(layer)]

    def _layers(self) -> list[Any]:
        """Return a backend for each Keras layer."""
        found = {id(item): item for _, item in members(self.module) if is_keras(item, "Layer")}
        return [self._backend_of(layer) for layer in found.values()]

    def _outer_layers(self) -> list[Any]:
        """Return a backend for each Keras layer that lies in no other."""
        backends = self._layers()
        inner = {id(x) for each in backends for x in each.layers() if x is not each.module}
        return [each for each in backends if id(each.module) not in inner]

    def settings(self) -> Hashable:
        # They are compared as text, because NaN differs from itself.
        plain = [repr(x) for _, x in members(self.module) if isinstance(x, int | float | str)]
        return (*plain, *[layer.settings() for layer in self._layers()])

    def constraint(self, handle: Any) -> Any:
        return handle.constraint

    def changed(self, handles: Collection[Any]) -> None:
        self.apply_constraints(handles)

    def to_device(self, gpu_id: int | None) -> None:
        device = runner.device_name(gpu_id)
        for path, handle, _ in self.variables():
            variable = self.variable_of(handle)
            if variable.dtype.is_floating and not variable.device.endswith(device):
                raise ShimError(
                    f"{path!r} is on {variable.device}, and TensorFlow can't move a variable. "
                    f"Make or load the model inside tf.device({device!r})."
                )
        self.chosen_device = device

    # Running

    def input_dtype(self, dtype: numpy.dtype) -> numpy.dtype:
        if not is_float(dtype):
            return super().input_dtype(dtype)
        for _, handle, _ in self.variables():
            # Keras layers convert their own inputs.
            if isinstance(handle, tf.Variable) and handle.trainable and handle.dtype.is_floating:
                return numpy.dtype(handle.dtype.as_numpy_dtype)
        return FLOAT32

    def call(self, inputs: ArgsKwargs, mode: Mode) -> tuple[Any, tf.Tensor | None]:
        training = mode.training
        if not callable(self.module):
            raise ShimError("The module can't be called. Give its class a __call__ method.")
        if mode.masked:
            inputs = masks.for_method(self.module.__call__, inputs)
        names = inspect.signature(self.module.__call__).parameters
        given = [name for name, each in names.items() if each.kind < each.VAR_POSITIONAL]
        flags = [x for x in FLAGS if x in names and x not in given[: len(inputs.args)]]
        try:
            with self.traced_rng.tracing(training):
                kwargs = dict.fromkeys(flags, training) | inputs.kwargs
                with interruptible():
                    outputs = self.module(*inputs.args, **kwargs)
            losses = self._losses() if training else []
        finally:
            for layer in self._layers():
                layer.clear_losses()
        totals = [tf.reduce_sum(tf.cast(loss, tf.float32)) for loss in losses]
        return outputs, tf.add_n(totals) if totals else None

    def _losses(self) -> list[tf.Tensor]:
        return [loss for layer in self._outer_layers() for loss in layer.module.losses]

    # Randomness

    def reseed(self, generator: numpy.random.Generator) -> None:
        super().reseed(generator)
        self.traced_rng = TracedRng(int(generator.integers(2**31)))
        for _, handle, kind in self.variables():
            if kind == "rng":
                self.write(handle, generator.integers(2**30, size=tuple(handle.shape)))

    def get_traced_rng(self) -> Any:
        return self.traced_rng.get_state()

    def set_traced_rng(self, state: Any) -> None:
        if not self.traced_rng.seek(state):
            self.traced_rng.set_state(state)
            self.forget_graphs()

    def rng_warning(self) -> str | None:
        if not self.traced_rng.hidden:
            return None
        warning = (
            f"TensorFlow doesn't show how far its {min(self.traced_rng.hidden)} has come, so "
            "a resumed run will draw other numbers. Draw from a tf.random.Generator that the "
            "module holds."
        )
        cause = _compat.why_no_op_callbacks()
        return f"{warning} {cause}" if cause else warning

    def set_dropout(self, rate: float) -> None:
        layers = [layer for layer in self._layers() if layer.contents.dropouts]
        if not layers:
            raise ShimError(
                "The model holds no Keras dropout layer, and the rate of tf.nn.dropout can't be "
                "set from outside. Remove `dropout`."
            )
        for layer in layers:
            layer.set_dropout(rate)

    # Building and saving

    def is_lazy(self) -> bool:
        # Nothing tells whether the first call will make variables.
        return not self._has_run

    def awaits_weights(self) -> bool:
        return self.is_lazy() and (
            not any(self.variables()) or any(x.awaits_weights() for x in self._layers())
        )

    def needs_example(self) -> bool:
        return True

    def build_on(self, inputs: ArgsKwargs, mode: Mode) -> None:
        with undone(self, is_state):
            self.call(inputs, mode)
        self._has_run = True

    def state_hooks(self) -> ModuleHooks:
        return ModuleHooks(self)

    def extra_state(self) -> dict[str, Any] | None:
        states = enumerate(layer.extra_state() for layer in self._layers())
        return {f"keras.{index}": state for index, state in states if state} or None

    def optional_state(self) -> list[str]:
        return [
            f"keras.{index}"
            for index, layer in enumerate(self._layers())
            if (optional := layer.optional_state()) and optional == list(layer.extra_state())
        ]

    def set_extra_state(self, state: dict[str, Any]) -> None:
        for index, layer in enumerate(self._layers()):
            layer.set_extra_state(state.get(f"keras.{index}", {}))

    def loaded(self) -> None:
        for layer in self._layers():
            layer.loaded()

    def summary(self) -> str:
        shapes = [f"  {path}: {tuple(handle.shape)}" for path, handle, _ in self.variables()]
        return "\n".join([type(self.module).__name__, *shapes])

    def __getstate__(self) -> dict[str, Any]:
        module = Picklable(self.module, ModuleRules())
        return {"module": module, "_has_run": self._has_run, "chosen": self._chosen}

    def __setstate__(self, state: dict[str, Any]) -> None:
        type(self).__init__(self, state["module"])
        self._has_run, self._chosen = state["_has_run"], state.get("chosen", {})
