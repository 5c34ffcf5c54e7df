"""`signature`: one description of any framework's model, or of a whole Thinc tree."""

from typing import Any

from .signatures.describing import describe
from .signatures.description import Signature
from .signatures.sandbox import sandbox

__all__ = ["Signature", "signature"]


def signature(
    model: Any, X: Any, *, dims: Any = None, training: bool = False, loss: int | str | None = None
) -> Signature:
    """Describe what `model` takes, holds and gives for inputs like `X`, and change nothing in it.

    dims: By input name, a shape or `{axis: item}`. An item is a name or None for a dynamic
        dimension, or a size for a fixed one. Other axes are found by trial. False fixes all.
    training: Describe `begin_update` and its backprop, and not `predict`.
    loss: The position or name of the output that is a loss. It implies `training`.
    """
    with sandbox(model) as tree:
        return describe(tree, X, dims, bool(training) or loss is not None, loss)
