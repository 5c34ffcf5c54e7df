"""`PyLayer`: a function with its own gradient, run in the framework of its arguments.

`torch.compile` traces through this file, and AutoGraph and Paddle would rewrite it.
"""

import functools
import inspect
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

from thinc.model import Model

from thinc_shims import pytree
from thinc_shims.errors import ShimError
from thinc_shims.framework import ClassName, all_frameworks, get_framework

from . import layer
from .layer import ARRAYS
from .node import Arguments, PyLayerSupport, run_forward

Function = TypeVar("Function", bound=Callable)

# These map the package and the name of a base class to the name of a framework.
_TENSORS = {kind: each.name for each in all_frameworks() for kind in each.tensor_types}
_VARIABLES = {kind: each.name for each in all_frameworks() for kind in each.variable_types}

_supports: dict[str, PyLayerSupport] = {}


def unconverted(function: Function) -> Function:
    """Keep the compilers that rewrite Python source from `function`, and from all that it calls."""
    for framework in all_frameworks():
        vars(function).update(framework.unconverted_marks)
    return function


def _constant(function: Function) -> Function:
    """Have the compilers that trace Python call `function`, and keep its result."""
    for framework in all_frameworks():
        vars(function).update(framework.constant_marks)
    return function


_constant(pytree.is_leaf_type)  # Its cache would break the graph.


def apply(op: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
    """Run a PyLayer in the framework of its arguments."""
    arguments = Arguments(op, args, kwargs)
    found: dict[str, str] = {}
    for name, value in list(arguments.values.items()):
        if pytree.leaves(value, lambda leaf: _framework_name(leaf, _VARIABLES) is not None):
            arguments.values[name] = value = pytree.map_leaves(lambda x: _unwrap(op, x), value)
        for path, leaf in pytree.named_leaves(value, name):
            framework = _framework_name(leaf, _TENSORS)
            if framework is not None and framework not in found:
                found[framework] = path
    if len(found) > 1:
        sources = ", ".join([f"{path} is from {framework}" for framework, path in found.items()])
        raise ShimError(
            f"{op.__name__}.apply got tensors of several frameworks: {sources}. "
            "Convert them to one framework."
        )
    autograd = _support(next(iter(found))).autograd() if found else ARRAYS
    node, result, inputs, outputs, kept = run_forward(op, autograd, arguments)
    attached = autograd.attach(node, inputs, outputs, kept)
    return pytree.replace(result, autograd.is_tensor, attached)


def _framework_name(leaf: Any, table: dict[ClassName, str]) -> str | None:
    if leaf is None or isinstance(leaf, (int, float, str)):
        return None
    for kind in inspect.getmro(type(leaf)):
        name = table.get((kind.__module__.partition(".")[0], kind.__name__))
        if name is not None:
            return name
    return None


def _unwrap(op: Any, leaf: Any) -> Any:
    framework = _framework_name(leaf, _VARIABLES)
    return leaf if framework is None else _support(framework).unwrap(leaf, op.__name__)


def _support(framework: str) -> PyLayerSupport:
    _load(framework)
    return _supports[framework]


@_constant
def _load(framework: str) -> None:
    """Import a framework's part, which a compiler can't trace."""
    if framework not in _supports:
        _supports[framework] = get_framework(framework).pylayer


class PyLayer:
    """A function with its own gradient.

    Subclass this with static methods `forward(ctx, ...)` and `backward(ctx, ...)`.

    `backward` takes one gradient for each tensor that `forward` returned, and returns one for
    each tensor that `forward` was given. Both get the tensors of the caller's framework.
    """

    if TYPE_CHECKING:  # Each subclass has its own signatures.
        forward: Any
        backward: Any
    else:

        @staticmethod
        def forward(ctx, *args, **kwargs):
            raise ShimError(f"{ctx!r} has no forward. Define a static `forward(ctx, ...)`.")

        @staticmethod
        def backward(ctx, *gradients):
            raise ShimError(f"{ctx!r} has no backward. Define a static `backward(ctx, ...)`.")

    @classmethod
    @unconverted
    def apply(cls, /, *args: Any, **kwargs: Any) -> Any:
        """Call `forward`, and have the arguments' framework call `backward` for its gradient."""
        return apply(cls, args, kwargs)

    @classmethod
    def as_layer(cls, /, **options: Any) -> Model:
        """Make a Thinc layer on NumPy or CuPy arrays. `options` go to every call of `forward`."""
        return Model(cls.__name__, functools.partial(layer.forward, cls, options))
