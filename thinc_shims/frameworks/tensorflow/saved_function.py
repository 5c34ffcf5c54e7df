"""The function through which a loaded SavedModel is run, and what it was traced for."""

import itertools
import warnings
from typing import Any

import tensorflow as tf
from thinc.types import ArgsKwargs

from thinc_shims.errors import ShimError

from . import _compat
from .members import attributes

FLAGS = ("training", "is_training")

ConcreteFunction = tf.types.experimental.ConcreteFunction

_TRAINING_OPS = ("Random", "StatelessRandom", "Assign")


def is_function(obj: Any) -> bool:
    """Tell whether `obj` is a loaded function or a concrete one."""
    return isinstance(obj, ConcreteFunction) or _compat.is_restored_function(obj)


def is_loaded(obj: Any) -> bool:
    """Tell whether `obj` is an object that `tf.saved_model.load` made."""
    return _compat.is_node(obj) and (
        type(obj).__name__ == _compat.LOADED_CLASS or "tensorflow_git_version" in vars(obj)
    )


def traces(function: Any) -> list[Any]:
    """Return the concrete functions of a loaded function."""
    if isinstance(function, ConcreteFunction):
        return [function]
    return _compat.restored_traces(function)


def captured(function: Any) -> list[tf.Variable]:
    """List the variables that the function uses, in the order in which it first does."""
    try:
        found = [variable for trace in traces(function) for variable in trace.variables]
    except AssertionError as error:
        raise ShimError(
            "The function's variables were freed with the object that tf.saved_model.load gave. "
            "Keep that object until the function is wrapped."
        ) from error
    return list({id(variable): variable for variable in found}.values())


def default_function(loaded: Any) -> Any:
    """Choose the function through which a whole SavedModel is run."""
    own = {key: x for key, x in attributes(loaded).items() if is_function(x) and traces(x)}
    signatures = dict(getattr(loaded, "signatures", {}))
    for found in (own.get("__call__"), own.get("serve"), signatures.get("serving_default")):
        if found is not None:
            return found
    if len(only := signatures or own) == 1:
        return next(iter(only.values()))
    choices = [f"loaded.{key}" for key in own] + [f"loaded.signatures[{x!r}]" for x in signatures]
    raise ShimError(
        "The SavedModel has no __call__, serve or serving_default. "
        + (f"Wrap one of: {', '.join(choices)}." if choices else "Save it with a traced function.")
    )


class SavedFunction:
    """A loaded function that is called with a layer's inputs and its mode."""

    def __init__(self, function: Any) -> None:
        if not traces(function):
            raise ShimError("The function was saved untraced. Save it with an input_signature.")
        self.function = function
        self.variables = captured(function)  # The function itself doesn't keep them alive.
        given = [_arguments(trace) for trace in traces(function)]
        self.flag = next((name for name in FLAGS if name in given[0]), None)
        self.modes = [each.pop(self.flag, None) for each in given]
        self.inputs, self.traced_for = given[0], given
        self.leading = _leading(traces(function)[0], self.flag)
        self.specs = [x for x in tf.nest.flatten(given) if isinstance(x, tf.TensorSpec)]
        self.is_signature = (
            isinstance(function, ConcreteFunction)
            and not (function.structured_input_signature or [()])[0]
        )

    def __call__(self, inputs: ArgsKwargs, training: bool) -> Any:
        args, kwargs = self._fitted(tuple(inputs.args), dict(inputs.kwargs))
        if self.flag is not None and len(args) <= len(self.inputs):
            kwargs.setdefault(self.flag, self._mode(training))
        outputs = self.function(*args, **kwargs)
        if self.is_signature and isinstance(outputs, dict) and len(outputs) == 1:
            return next(iter(outputs.values()))  # TensorFlow puts even one output in a dict.
        return outputs

    def _fitted(self, args: tuple, kwargs: dict[str, Any]) -> tuple[tuple, dict[str, Any]]:
        if self.is_signature:
            if len(args) == len(self.inputs) == 1:
                kwargs = {next(iter(self.inputs)): args[0], **kwargs}
                args = ()
            if args or set(kwargs) - {self.flag} != set(self.inputs):
                raise ShimError(f"The signature takes a dict with the keys {list(self.inputs)}.")
            for name, spec in self.inputs.items():
                if not spec.is_compatible_with(kwargs[name]):
                    raise ShimError(f"The input {name!r} must be {describe_spec(spec)}.")
            return args, kwargs
        # Keras exports a function of one argument, which holds all inputs.
        name, first = next(iter(self.inputs.items()), (None, None))
        if isinstance(first, list | tuple) and len(args) > len(self.inputs):
            return (args if isinstance(first, tuple) else list(args),), kwargs
        if isinstance(first, dict) and not args and name not in kwargs:
            return (kwargs,), {}
        return args, kwargs

    def _mode(self, training: bool) -> Any:
        """Return the value of the flag for which there is a trace, in this mode if possible."""
        for mode in self.modes:
            if isinstance(mode, tf.TensorSpec):
                return tf.constant(training)
            if bool(mode) == training:
                return mode
        return self.modes[0]

    def warn_if_training(self) -> None:
        """Warn if the function has no mode in which it is deterministic and keeps its state."""
        if self.flag is not None and not all(mode is True for mode in self.modes):
            return
        graphs = [trace.graph.as_graph_def() for trace in traces(self.function)]
        bodies = [x.node for x in graphs] + [f.node_def for x in graphs for f in x.library.function]
        found = {node.op for body in bodies for node in body if node.op.startswith(_TRAINING_OPS)}
        if found:
            warnings.warn(
                f"The saved function has one mode, in which it runs {', '.join(sorted(found))}, so "
                "predict will be random or change its state too. Save it with training=False, or "
                "with a `training` argument that is traced both ways.",
                stacklevel=2,
            )


def describe_spec(spec: tf.TensorSpec) -> str:
    return f"{spec.dtype.name} {spec.shape}"


def _leading(trace: Any, flag: str | None) -> list[str]:
    """List the names of the arguments that can be given by position, before the mode."""
    count = len((trace.structured_input_signature or [()])[0])
    return list(itertools.takewhile(lambda name: name != flag, list(_arguments(trace))[:count]))


def _arguments(trace: Any) -> dict[Any, Any]:
    """Return, by name, the specs and plain values that a concrete function was traced for."""
    if trace.structured_input_signature is None:  # TensorFlow 1 saved it.
        pairs = zip(_compat.argument_names(trace), trace.inputs, strict=False)
        return {name: tf.TensorSpec.from_tensor(tensor) for name, tensor in pairs}
    args, kwargs = trace.structured_input_signature
    return dict(zip(trace.function_type.parameters, args, strict=False)) | kwargs
