"""The backend for a loaded SavedModel, or one of its functions."""

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy
from thinc.types import ArgsKwargs

from thinc_shims import pytree
from thinc_shims.arrays import is_float
from thinc_shims.backend.builtin import Mode, VjpFunction
from thinc_shims.backend.contract import Gradients, Kind, Variable
from thinc_shims.errors import ShimError
from thinc_shims.interrupts import interruptible

from . import _compat, kinds, masks
from .backend import ModuleBackend
from .graphs import is_differentiable
from .members import is_variable, members
from .saved_function import SavedFunction, default_function, describe_spec, is_function, is_loaded

# Keras lists its variables again in these, the last in an order that differs between exports.
_REPEATS = ("trainable_variables.", "non_trainable_variables.", f"{_compat.ALL_VARIABLES}.")


class SavedModelBackend(ModuleBackend):
    def __init__(self, module: Any, known: dict[str, Kind] | None = None) -> None:
        super().__init__(module)
        self._has_run = True
        self.function = SavedFunction(module if is_function(module) else default_function(module))
        self.function.warn_if_training()
        held = [] if is_function(module) else members(module)
        paths = {path: x for path, x in held if is_variable(x) and not path.startswith(_REPEATS)}
        # Names repeat and differ between exports, so the others go by position.
        listed = set(map(id, paths.values()))
        others = [variable for variable in self.function.variables if id(variable) not in listed]
        paths.update((f"captured.{index}", variable) for index, variable in enumerate(others))
        if known is None:
            is_alone = is_function(module)
            untrained = (
                kinds.untrained_by_loaded_models() if is_alone else kinds.untrained_in(module)
            )
        else:
            untrained = {id(paths[path]): kind for path, kind in known.items() if path in paths}
        self._variables = [
            (path, x, kinds.kind_of(path, x, untrained)) for path, x in paths.items()
        ]

    @classmethod
    def accepts(cls, module: Any) -> bool:
        return is_loaded(module) or is_function(module)

    def variables(self) -> Iterator[Variable]:
        return ((path, x, self._chosen.get(path, kind)) for path, x, kind in self._variables)

    def _layers(self) -> list[Any]:
        return []

    def settings(self) -> None:
        return None

    def declared_specs(self) -> list[Any]:
        return self.function.specs

    def needs_example(self) -> bool:
        return False

    def input_dtype(self, dtype: numpy.dtype) -> numpy.dtype:
        numeric = [spec.dtype for spec in self.function.specs if spec.dtype.is_numeric]
        declared = {numpy.dtype(each.as_numpy_dtype) for each in numeric}
        floats = set(filter(is_float, declared))
        # A Keras Input takes ids as floats unless it is told otherwise.
        fitting = floats if is_float(dtype) else declared - floats or floats
        if dtype in declared or dtype.kind == "b":
            return dtype
        return fitting.pop() if len(fitting) == 1 else super().input_dtype(dtype)

    def check_inputs(self, inputs: ArgsKwargs, mode: Mode) -> None:
        specs = self.function.specs
        # The mask is converted to what the function takes, or left out.
        for tensor in pytree.leaves(inputs.args[0] if mode.masked else inputs, self.is_tensor):
            if tensor.shape.rank and not any(spec.is_compatible_with(tensor) for spec in specs):
                raise ShimError(
                    f"An input is {describe_spec(tensor)}, but the function was saved for "
                    f"{', '.join(dict.fromkeys(map(describe_spec, specs)))}. Pass that, or save it "
                    "with None for each axis that varies."
                )

    def fixed_axes(self, inputs: ArgsKwargs, mode: Mode) -> dict[int, Any]:
        # An open axis would match a trace that was made for another size.
        fixed = {}
        for tensor in pytree.leaves(inputs, self.is_tensor):
            shapes = [x.shape for x in self.function.specs if x.shape.rank == tensor.shape.rank]
            fixed[id(tensor)] = [
                None if all(shape[axis] is None for shape in shapes) else size
                for axis, size in enumerate(tensor.shape)
            ]
        if mode.masked:  # A function that takes no mask has no say in the mask's axes.
            padded, mask = inputs.args
            fixed[id(mask)] = fixed[id(padded)][:2]
        return fixed

    def call(self, inputs: ArgsKwargs, mode: Mode) -> tuple[Any, None]:
        if mode.masked:
            inputs = masks.for_saved(self.function, inputs)
        with interruptible():
            return self.function(inputs, mode.training), None

    def record(self, inputs: ArgsKwargs, mode: Mode) -> tuple[Any, VjpFunction]:
        with _gradient_needed():
            outputs, pullback = super().record(inputs, mode)
        sources = [*pytree.leaves(inputs, self.is_tensor), *(x for _, x in self.trainable())]
        expects_some = any(map(is_differentiable, sources))

        def checked(*arguments: Any) -> Gradients:
            with _gradient_needed():
                d_inputs, d_weights = pullback(*arguments)
                if expects_some and not d_weights and all(each is None for each in d_inputs):
                    raise LookupError("none leads from its outputs to an input or a variable")
            return d_inputs, d_weights

        return outputs, checked

    def __getstate__(self) -> dict[str, Any]:
        # The copy of a function has no model beside it that tells which variables are trained.
        return {**super().__getstate__(), "kinds": {path: x for path, _, x in self._variables}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        type(self).__init__(self, state["module"], state.get("kinds"))
        self._chosen = state.get("chosen", {})


@contextlib.contextmanager
def _gradient_needed() -> Iterator[None]:
    try:
        yield
    except LookupError as error:
        if isinstance(error, KeyError | IndexError):
            raise
        raise ShimError(
            f"The saved graph has no gradient: {str(error).split('. ')[0]}. Use it with predict "
            "alone, or save it again with operations that TensorFlow can differentiate."
        ) from error
