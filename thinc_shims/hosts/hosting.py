"""Any Thinc model as a differentiable part of another framework's model."""

from typing import Any, Literal

from thinc.model import Model

from ..shims.lookup import imported
from .guest import Guest

Owner = Literal["host", "thinc"]


def as_torch(model: Model, *, owner: Owner = "host") -> Any:
    """Make a `torch.nn.Module` of an initialized Thinc model.

    owner: With "host", the weights are the module's parameters, for torch's optimizers. With
        "thinc", backward passes add their gradients to the model, for `model.finish_update`.
    """
    return _module("torch").ThincModule(Guest(model, owner))


def as_paddle(model: Model, *, owner: Owner = "host") -> Any:
    """Make a `paddle.nn.Layer` of an initialized Thinc model. `owner` is as in `as_torch`."""
    return _module("paddle").ThincLayer(Guest(model, owner))


def as_keras(
    model: Model, *, owner: Owner = "host", output_shape: Any = None, name: str | None = None
) -> Any:
    """Make a Keras layer of an initialized Thinc model. `owner` is as in `as_torch`.

    output_shape: For a model whose shapes can't be found by running it on ones. A shape such as
        `(None, 10)`, a tuple, list or dict of shapes, or a function from the inputs' shapes.
    """
    return _module("keras").ThincLayer(Guest(model, owner, output_shape), name=name)


def as_jax(model: Model, *, owner: Owner = "host", output_shape: Any = None) -> Any:
    """Make a JAX callable of an initialized Thinc model. The options are as in `as_keras`.

    `hosted(x)` uses the current weights, and `hosted.apply(params, x)` those in a dict such as
    `hosted.params`. Both take `training=True`.
    """
    return _module("jax").ThincFunction(Guest(model, owner, output_shape))


def _module(framework: str) -> Any:
    return imported(f"{__package__}.in_{framework}")
