"""The part of a backend that runs on JAX: compiled where it can be, else eagerly."""

import functools
from abc import abstractmethod
from collections.abc import Hashable, Sequence
from typing import Any

import jax
import numpy
from thinc.types import ArgsKwargs

from thinc_shims import devices, pytree
from thinc_shims.arrays import Array
from thinc_shims.backend.builtin import BuiltinBackend, Mode, VjpFunction
from thinc_shims.backend.contract import Gradients
from thinc_shims.backend.trace_cache import EagerWarning, cache_key
from thinc_shims.framework import passes_through
from thinc_shims.interrupts import guarded, interruptible
from thinc_shims.pytree import TreeDef

from . import ids, passes, tensors
from .passes import Linearization, PassResult, Tensors
from .programs import Program, ProgramCache, make_room

# The value of each variable by the id of its handle, since handles may compare as arrays do.
Values = dict[int, jax.Array]


class OnJax(BuiltinBackend):
    """The base of the backends whose models compute with JAX."""

    options = ("jit_compile",)
    compiles_shapes = True
    jit_compile = True

    def __init__(self, module: Any) -> None:
        super().__init__(module)
        self._notice = EagerWarning()
        self._programs = ProgramCache()
        self._listed: tuple[Any, dict[int, Any], tuple[tuple[int, str], ...]] = (None, {}, ())

    @abstractmethod
    def value_of(self, handle: Any) -> jax.Array: ...

    @abstractmethod
    def set_value(self, handle: Any, value: jax.Array) -> None: ...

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

    def is_tensor(self, obj: Any) -> bool:
        return tensors.is_tensor(obj)

    def to_tensor(self, array: Array) -> jax.Array:
        return tensors.placed(array, None if tensors.only_cpu() else self._device())

    def to_array(self, tensor: Any) -> Array:
        return tensors.to_array(tensor)

    def input_dtype(self, dtype: numpy.dtype) -> numpy.dtype:
        return jax.dtypes.canonicalize_dtype(super().input_dtype(dtype))

    def read(self, handle: Any) -> Array:
        return tensors.to_array(self.value_of(handle))

    def write(self, handle: Any, array: Array) -> None:
        self.set_value(handle, tensors.to_tensor(array, self.value_of(handle)))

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

    def infer(self, inputs: ArgsKwargs, mode: Mode) -> Any:
        return self._run(inputs, mode, False)[0]

    def record(self, inputs: ArgsKwargs, mode: Mode) -> tuple[Any, VjpFunction]:
        return self._run(inputs, mode, True)

    def _run(self, inputs: ArgsKwargs, mode: Mode, records: bool) -> tuple[Any, VjpFunction]:
        self.check_inputs(inputs, mode)
        if (listed := self.variables()) is not self._listed[0]:
            found = {id(handle): (handle, kind) for _, handle, kind in listed}
            roles = tuple([(key, kind) for key, (_, kind) in found.items()])
            self._listed = (listed, {key: x for key, (x, _) in found.items()}, roles)
        _, variables, kinds = self._listed
        flat = pytree.leaves(inputs, self.is_tensor)
        count = len(flat)
        handles = dict(enumerate(variables.values(), count))
        arguments = [*flat, *map(self.value_of, handles.values())]
        make_room()
        program = self._program(inputs, mode, records, kinds, handles, arguments)
        for index, size in program.table_sizes:
            ids.check(self.to_array(flat[index]), size, f"Input {index}")
        # If an eager run fails too, the fault is in the input, and this error is the one to show.
        with interruptible():
            linearization, result = program.run(arguments)
        _finish(result)
        self._notice.give(self.module, program.failure)
        for index, value in result.updates.items():
            self.set_value(handles[index], value)
        residuals = result.residuals(linearization, arguments) if records else []
        backward = (
            linearization.compiled_backward if program.is_compiled else linearization.backward
        )

        def pullback(
            _roots: Sequence[Any], gradients: Sequence[Any], loss_scale: float, _retain_graph: bool
        ) -> Gradients:
            used = tuple([index for index in linearization.roots if gradients[index] is not None])
            scale = () if loss_scale == 1 else (loss_scale,)
            make_room()
            found = backward(used, residuals, [gradients[index] for index in used], *scale)
            _finish(found)
            d_weights = [(handles[index], x) for index, x in found.items() if index >= count]
            return [found.get(index) for index in range(count)], d_weights

        return linearization.treedef.unflatten(result.outputs), pullback

    def _program(
        self,
        inputs: ArgsKwargs,
        mode: Mode,
        records: bool,
        kinds: tuple[tuple[int, str], ...],
        handles: dict[int, Any],
        arguments: Tensors,
    ) -> Program:
        structure = cache_key(self, inputs, lambda _: None)
        types = tuple([(each.shape, each.dtype) for each in arguments])
        key = (records, mode, structure, types, kinds, self.settings(), jax.config.jax_disable_jit)
        if (program := self._programs.get(key)) is not None:
            return program
        count = len(arguments) - len(handles)
        _, treedef = pytree.flatten(inputs, self.is_tensor)
        apply = functools.partial(self._apply_flat, treedef, handles, mode)
        trainable = [i for i, (_, kind) in enumerate(kinds, count) if kind == "trainable"]

        def run(arguments: Tensors) -> tuple[Linearization, PassResult]:
            if records:
                return passes.training(apply, [*range(count), *trainable], arguments)
            return passes.inference(apply, arguments)

        if structure is None:
            return Program(run, set(), False, "an input is neither an array nor a plain value.")
        if jax.config.jax_disable_jit:
            return Program(run, set(), False)
        try:
            with interruptible():
                compiled, jaxpr = passes.compiled(run, arguments)
        except Exception as error:
            if passes_through(error):
                raise
            failure = str(error).strip().partition("\n")[0] or type(error).__name__
            return self._programs.put(key, Program(run, set(), False, failure))
        return self._programs.put(key, Program(compiled, ids.table_sizes(jaxpr, count), True))

    def _apply_flat(
        self, treedef: TreeDef, handles: dict[int, Any], mode: Mode, arguments: Tensors
    ) -> tuple[Any, jax.Array | None, dict[int, jax.Array]]:
        inputs = treedef.unflatten(arguments)
        before = {id(handle): arguments[index] for index, handle in handles.items()}
        with guarded():  # The scopes around the model's own code must close.
            outputs, loss, after = self.apply(before, inputs, mode)
        updates = {index: after.get(id(each), arguments[index]) for index, each in handles.items()}
        return outputs, loss, {i: x for i, x in updates.items() if x is not arguments[i]}


def _finish(results: Any) -> None:
    """Wait for results on a GPU, because CuPy may reuse the memory of an argument at once."""
    if devices.HAS_CUPY and not tensors.only_cpu():
        jax.block_until_ready(results)
