"""Keras's variables, layers and optimizers in a checkpoint."""

import contextlib
from collections.abc import Iterator
from typing import Any

import keras
import numpy

from thinc_shims.arrays import Array, aligned_copy
from thinc_shims.checkpoint.framework_objects import FrameworkModel, Stateful, guests
from thinc_shims.checkpoint.plan import Child, Part, RestorePlan, refusal
from thinc_shims.checkpoint.records import Record, Writer
from thinc_shims.checkpoint.tensors import FrameworkSavers, check_fits
from thinc_shims.errors import UNCHANGED, LoadError, ShimError
from thinc_shims.framework import get_framework
from thinc_shims.hosting.host import Host

from . import _compat

# These decide which variables an optimizer makes.
_SWITCHES = ("amsgrad", "centered", "momentum", "use_ema", "gradient_accumulation_steps")


def _below() -> Any:
    return get_framework(keras.backend.backend())


def _read(variable: keras.Variable) -> Array:
    if _compat.hosted_value(variable) is None:
        raise ShimError(
            f"{variable.path!r} has no value, as during fit on JAX. Put the Keras model in the "
            "Checkpoint, or call its jax_state_sync() first."
        )
    return _below().savers.to_array(variable.value)


def _assign(variable: keras.Variable, array: numpy.ndarray) -> None:
    variable.assign(_below().savers.to_tensor(aligned_copy(array), {}, None))


def _eagerly() -> contextlib.AbstractContextManager[Any]:
    """Leave any `tf.function` that is being traced, which would repeat the block in each call."""
    if keras.backend.backend() != "tensorflow":
        return contextlib.nullcontext()
    return _below().module("host").tf.init_scope()


def _inner(optimizer: keras.Optimizer) -> Any:
    return getattr(optimizer, "inner_optimizer", None)


def _variables(optimizer: keras.Optimizer, others: list[Any]) -> list[keras.Variable]:
    """List an optimizer's variables, without those of the others, which it holds."""
    theirs = {id(x) for other in others if other is not None for x in other.variables}
    return [x for x in optimizer.variables if id(x) not in theirs]


def _own_variables(optimizer: keras.Optimizer) -> list[keras.Variable]:
    return _variables(optimizer, [_inner(optimizer)])


def _check(path: str, arrays: list[numpy.ndarray], variables: list[keras.Variable]) -> None:
    if len(arrays) != len(variables):
        raise refusal(
            path,
            f"it was saved with {len(arrays)} variables, but here it has {len(variables)}. Give "
            "it the same trainable weights, in the same order",
        )
    for array, variable in zip(arrays, variables, strict=True):
        # This stands for the variable, which has no value that could be read during tracing.
        like = numpy.broadcast_to(numpy.zeros((), variable.dtype), tuple(variable.shape))
        check_fits(f"{path}/{variable.name}", array, like)


class _DeferredBuild:
    """A stand-in for the `build` of an optimizer, which then fills the variables that it has made.

    Only its first step tells an optimizer which weights it trains.
    """

    def __init__(
        self, optimizer: keras.Optimizer, path: str, arrays: list[numpy.ndarray], done: int
    ) -> None:
        self.optimizer, self.path, self.arrays, self.done = optimizer, path, arrays, done
        self._settings = {}
        if isinstance(optimizer, keras.optimizers.LossScaleOptimizer):
            # The first loss is scaled before the build. The scale is the last of its variables.
            self._settings["initial_scale"] = optimizer.initial_scale
            optimizer.initial_scale = float(arrays[-1])
        vars(optimizer)["build"] = self

    @classmethod
    def on(cls, optimizer: keras.Optimizer) -> "_DeferredBuild | None":
        build = vars(optimizer).get("build")
        return build if isinstance(build, cls) else None

    def cancel(self) -> None:
        vars(self.optimizer).update(self._settings)
        del vars(self.optimizer)["build"]

    def __call__(self, *args: Any, **kwargs: Any) -> None:
        type(self.optimizer).build(self.optimizer, *args, **kwargs)
        self.cancel()
        variables = _own_variables(self.optimizer)
        try:
            _check(self.path, self.arrays, variables)
        except LoadError as error:
            problem = str(error).removesuffix(UNCHANGED)
            raise LoadError(f"{problem}The optimizer now lacks its saved state.") from None
        with _eagerly():
            for variable, array in list(zip(variables, self.arrays, strict=True))[self.done :]:
                _assign(variable, array)


class _OptimizerState(Stateful):
    obj: keras.Optimizer

    def children(self) -> Iterator[Child]:
        if (inner := _inner(self.obj)) is not None:
            yield Child("inner_optimizer", inner)

    def settings(self) -> dict[str, Any]:
        found = {name: bool(getattr(self.obj, name, False)) for name in _SWITCHES}
        has_rate = any(x.name == "learning_rate" for x in _own_variables(self.obj))
        return {**found, "schedule": not has_rate}

    def get_state(self) -> Any:
        arrays = list(map(_read, _own_variables(self.obj)))
        if (waiting := _DeferredBuild.on(self.obj)) is not None:
            arrays = arrays[: waiting.done] + waiting.arrays[waiting.done :]
        return {"built": self.obj.built or waiting is not None, "variables": arrays}

    def plan_state(self, state: Any, plan: RestorePlan) -> None:
        optimizer, arrays = self.obj, state["variables"]
        if optimizer.built and not state["built"]:
            raise refusal(
                self.path,
                "it was saved before it was built, and Keras can't take an optimizer back to "
                "that. Restore into a new one",
            )
        variables, is_deferred = _own_variables(optimizer), state["built"] and not optimizer.built
        if is_deferred:  # These are the step count and the rate, which come first.
            others = [_inner(optimizer), *getattr(optimizer, "optimizers", ())]
            variables = _variables(optimizer, others)
        _check(self.path, arrays[: len(variables)] if is_deferred else arrays, variables)
        if (waiting := _DeferredBuild.on(optimizer)) is not None:
            plan.change(waiting.cancel)
        for variable, array in zip(variables, arrays, strict=False):
            plan.change(_assign, variable, array)
        if is_deferred:
            plan.deferred.append(self.path)
            plan.change(_DeferredBuild, optimizer, self.path, arrays, len(variables))


class _QuietBuild:
    """A stand-in for the build that starts a model's first `fit`, which draws no random numbers.

    On torch that build starts a data loader, which takes a seed from torch's generator. The run
    that was saved had already done so.
    """

    def __init__(self, model: keras.Model) -> None:
        self.model = model
        vars(model)[_compat.SYMBOLIC_BUILD] = self

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        del vars(self.model)[_compat.SYMBOLIC_BUILD]
        with contextlib.ExitStack() as stack:
            _below().rng.preserve(stack)
            return getattr(self.model, _compat.SYMBOLIC_BUILD)(*args, **kwargs)


class _Model(FrameworkModel):
    def save(self, writer: Writer) -> Record:
        has_fitted = getattr(self.obj, "train_function", None) is not None
        is_waiting = _compat.SYMBOLIC_BUILD in vars(self.obj)
        return {**super().save(writer), "has_fitted": has_fitted or is_waiting}

    def check(self, record: Record, source: str, plan: RestorePlan) -> None:
        super().check(record, source, plan)
        draws = keras.backend.backend() == "torch" and hasattr(self.obj, _compat.SYMBOLIC_BUILD)
        if draws and record.get("has_fitted"):
            plan.change(_QuietBuild, self.obj)


def _layers(layer: keras.Layer) -> list[keras.Layer]:
    return _compat.flatten_layers(layer, recursive=True) or [layer, *getattr(layer, "layers", ())]


class KerasSavers(FrameworkSavers):
    def part(self, child: Child, path: str) -> Part | None:
        obj = child.obj
        if isinstance(obj, keras.Optimizer):
            return _OptimizerState(obj, path)
        if not isinstance(obj, keras.Layer):
            return None
        if hasattr(obj, "jax_state_sync"):  # During `fit` on JAX, the variables are empty.
            obj.jax_state_sync()
        children = guests(layer for layer in _layers(obj) if isinstance(layer, Host))
        if isinstance(optimizer := getattr(obj, "optimizer", None), keras.Optimizer):
            children.append(Child("#optimizer", optimizer))
        return _Model(obj, path, children)

    def is_tensor(self, obj: Any) -> bool:
        return isinstance(obj, keras.Variable)

    def is_variable(self, tensor: keras.Variable) -> bool:
        return True

    def to_array(self, tensor: keras.Variable) -> Array:
        return _read(tensor)

    assign = staticmethod(_assign)

    def traits(self, tensor: keras.Variable) -> Record:
        return {"trainable": tensor.trainable}

    def to_tensor(self, array: numpy.ndarray, traits: Record, like: Any) -> keras.Variable:
        return keras.Variable(array, dtype=array.dtype.name, trainable=traits["trainable"])


SAVERS = KerasSavers()
