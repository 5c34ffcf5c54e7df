"""A function with its own gradient, written once for every framework."""

import functools
from typing import TYPE_CHECKING, Any

from thinc.model import Model

from ..errors import ShimError
from .custom import dispatch, layer
from .custom.rewriting import unconverted


class PyLayer:
    """Subclass this with static methods `forward(ctx, ...)` and `backward(ctx, ...)`.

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
        return dispatch.apply(cls, args, kwargs)

    @classmethod
    def as_layer(cls, /, **options: Any) -> Model:
        """A Thinc layer on NumPy or CuPy arrays. `options` go to every call of `forward`."""
        return Model(cls.__name__, functools.partial(layer.forward, cls, options))
