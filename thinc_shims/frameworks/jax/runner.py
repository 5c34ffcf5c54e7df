"""The part of a backend that runs on JAX: compiled where it can be, else eagerly."""

import contextlib
import functools
from abc import abstractmethod
from collections.abc import Hashable, Sequence
from typing import Any, ClassVar

import jax
import numpy
from thinc.types import ArgsKwargs

from thinc_shims import devices, pytree
from thinc_shims.arrays import FLOAT32, Array, aligned_copy
from thinc_shims.backend.builtin import BuiltinBackend, Mode, VjpFunction
from thinc_shims.backend.contract import Gradients
from thinc_shims.backend.exchange import Exchange
from thinc_shims.backend.tensors import forms_of
from thinc_shims.backend.trace_cache import EagerWarning, structure_key
from thinc_shims.framework import passes_through
from thinc_shims.interrupts import guarded, interruptible
from thinc_shims.pytree import TreeDef

from . import ids, passes, tensors
from .exchange import AdoptedArrays
from .passes import Linearization, PassResult, Tensors
from .programs import Program, ProgramCache, make_room
from .streams import SharedMemory

# The value of each variable by the id of its handle, since handles may compare as arrays do.
Values = dict[int, jax.Array]


class _Listed:
    """A model's variables, each once, in the order in which its programs take them."""

    def __init__(self, source: Any) -> None:
        self.source = source
        found = {id(handle): (handle, kind) for _, handle, kind in source}
        self.handles = [handle for handle, _ in found.values()]
        self.roles = tuple([(key, kind) for key, (_, kind) in found.items()])


class OnJax(BuiltinBackend):
    """The base of the backends whose models compute with JAX."""

    options: ClassVar[tuple[str, ...]] = ("jit_compile",)
    compiles_shapes = True
    jit_compile = True
    is_exact_on_trial = True

    def __init__(self, module: Any) -> None:
        super().__init__(module)
        self._notice = EagerWarning()
        self._programs = ProgramCache()
        self._listed = _Listed(())
        self._shared = SharedMemory()

    @abstractmethod
    def value_of(self, handle: Any) -> jax.Array: ...

    @abstractmethod
    def set_value(self, handle: Any, value: jax.Array) -> None: ...

    def set_values(self, handles: Sequence[Any], values: Sequence[jax.Array]) -> None:
        for handle, value in zip(handles, values, strict=True):
            self.set_value(handle, value)

    @abstractmethod
    def apply(
        self, values: Values, inputs: ArgsKwargs, mode: Mode
    ) -> tuple[Any, jax.Array | None, Values]:
        """Run the model on these values, and leave the model itself as it is.

        Returns the outputs, any loss that the model adds itself, and the values afterwards.
        """

    def settings(self) -> Hashable:
        """Return the Python state that a compiled program has built in. Call `variables` first."""
        return None

    def check_inputs(self, inputs: ArgsKwargs, mode: Mode) -> None:
        """Refuse values that the model would corrupt."""

    is_tensor = staticmethod(tensors.is_tensor)

    def to_array(self, tensor: jax.Array) -> Array:
        array = tensors.to_array(tensor)
        if type(array) is not numpy.ndarray:
            self._shared.hold(array.device.id, [array])
        return array

    def to_tensor(self, array: Array) -> jax.Array:
        return tensors.placed(array, None if tensors.only_cpu() else self._device())

    def input_dtype(self, dtype: numpy.dtype) -> numpy.dtype:
        dtype = super().input_dtype(dtype)
        return dtype if dtype is FLOAT32 else jax.dtypes.canonicalize_dtype(dtype)

    def copy_in(self, array: numpy.ndarray) -> jax.Array:
        if tensors.only_cpu() is None:
            return super().copy_in(array)
        return tensors.on_cpu(aligned_copy(array, FLOAT32), False)

    def read(self, handle: Any) -> Array:
        return tensors.to_array(self.value_of(handle))

    def write(self, handle: Any, array: Array) -> None:
        self.set_value(handle, tensors.to_tensor(array, self.value_of(handle)))

    def exchange(self, handles: Sequence[Any]) -> Exchange:
        return AdoptedArrays(self, handles) if tensors.only_cpu() else super().exchange(handles)

    def _device(self) -> Any:
        first = next(iter(self.variables()), None)
        return None if first is None else tensors.device_of(self.value_of(first[1]))

    @property
    def gpu_id(self) -> devices.Device:  # type: ignore[override]
        return None if tensors.only_cpu() else tensors.gpu_id_of(self._device())

    def to_device(self, gpu_id: int | None) -> None:
        device = tensors.device(gpu_id)
        for _, handle, _ in self.variables():
            if (value := self.value_of(handle)).devices() != {device}:
                self.set_value(handle, jax.device_put(value, device))

    def hand_over(self) -> None:
        """Do nothing, since what has crossed is held until the next `fence`."""

    def fence(self) -> None:
        if not self._shared.release():
            super().fence()

    def on_trial(self) -> contextlib.AbstractContextManager[Any]:
        if self.gpu_id is None:
            return super().on_trial()
        return jax.default_matmul_precision("highest")

    def infer(self, inputs: ArgsKwargs, mode: Mode) -> Any:
        return self._run(inputs, mode, False)[0]

    def record(self, inputs: ArgsKwargs, mode: Mode) -> tuple[Any, VjpFunction]:
        return self._run(inputs, mode, True)

    def _run(self, inputs: ArgsKwargs, mode: Mode, records: bool) -> tuple[Any, VjpFunction]:
        self.check_inputs(inputs, mode)
        listed, self.is_checked = self.variables(), True
        if listed is not self._listed.source:
            self._listed = _Listed(listed)
        settings, self.is_checked = self.settings(), False
        flat, variables = pytree.input_leaves(inputs, self.is_tensor), self._listed.handles
        count, arguments = len(flat), [*flat, *map(self.value_of, variables)]
        if (gpu_id := self.gpu_id if devices.HAS_CUPY else None) is not None:
            self._shared.begin_pass(gpu_id, arguments, not records)
        make_room()
        structure, state = structure_key(self, inputs), (self._listed.roles, settings)
        key = (records, mode, structure, forms_of(self, inputs), state, jax.config.jax_disable_jit)
        if (program := self._programs.get(key)) is None:
            program = self._program(inputs, mode, records, structure, arguments)
            if program.is_compiled or (structure is not None and program.failure):
                self._programs.put(key, program)
        # If an eager run fails too, the fault is in the input, and this error is the one to show.
        with interruptible():
            linearization, (outputs, updates, own_residuals) = program.run(*arguments)
        for index, size in linearization.table_sizes:
            ids.check(self.to_array(flat[index]), size, f"Input {index}")
        if gpu_id is not None:
            self._shared.hold(gpu_id, outputs)
        if program.failure:
            self._notice.give(self.module, program.failure)
        for index, value in updates.items():
            self.set_value(variables[index - count], value)
        borrowed = list(map(arguments.__getitem__, linearization.borrowed))

        def pullback(
            _roots: Sequence[Any], gradients: Sequence[Any], loss_scale: float, _retain_graph: bool
        ) -> Gradients:
            used = tuple([index for index in linearization.roots if gradients[index] is not None])
            scale = () if loss_scale == 1 else (loss_scale,)
            make_room()
            seeds = list(map(gradients.__getitem__, used))
            if gpu_id is not None:
                self._shared.begin_pass(gpu_id, [*seeds, *borrowed], True)
            found = linearization.pull(
                used, program.is_compiled, own_residuals, borrowed, seeds, *scale
            )
            if gpu_id is not None:
                self._shared.hold(gpu_id, found.values())
            d_weights = [(variables[i - count], x) for i, x in found.items() if i >= count]
            return list(map(found.get, range(count))), d_weights

        if gpu_id is not None and records:
            self._shared.release_with(pullback)
        return linearization.treedef.unflatten(outputs), pullback

    def _program(
        self, inputs: ArgsKwargs, mode: Mode, records: bool, structure: Any, arguments: Tensors
    ) -> Program:
        """Plan a pass for one kind of input. If a variable changes shape, `jit` traces again."""
        count = len(arguments) - len(self._listed.handles)
        _, treedef = pytree.flatten(inputs, self.is_tensor)
        handles = dict(enumerate(self._listed.handles, count))
        apply = functools.partial(self._apply_flat, treedef, handles, mode)
        roles = enumerate(self._listed.roles, count)
        trainable = [index for index, (_, kind) in roles if kind == "trainable"]

        def run(*arguments: jax.Array) -> tuple[Linearization, PassResult]:
            if records:
                return passes.training(apply, count, trainable, list(arguments))
            return passes.inference(apply, list(arguments))

        if structure is None:
            return Program(run, False, "an input is neither an array nor a plain value.")
        if jax.config.jax_disable_jit:
            return Program(run, False)
        try:
            with interruptible():
                return Program(passes.compiled(run, count, arguments), True)
        except Exception as error:
            if passes_through(error):
                raise
            return Program(
                run, False, str(error).strip().partition("\n")[0] or type(error).__name__
            )

    def _apply_flat(
        self, treedef: TreeDef, handles: dict[int, Any], mode: Mode, arguments: Tensors
    ) -> tuple[Any, jax.Array | None, dict[int, jax.Array]]:
        inputs = treedef.unflatten(arguments)
        before = {id(handle): arguments[index] for index, handle in handles.items()}
        with guarded():  # The scopes around the model's own code must close.
            outputs, loss, after = self.apply(before, inputs, mode)
        updates = {index: after.get(id(each), arguments[index]) for index, each in handles.items()}
        return outputs, loss, {i: x for i, x in updates.items() if x is not arguments[i]}
