"""A host's call of its guest as flat lists of arrays, and the calls that are refused."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy
from thinc.types import ArgsKwargs, Padded, Ragged
from thinc.util import is_xp_array

from thinc_shims import pytree
from thinc_shims.arrays import Array, for_thinc
from thinc_shims.errors import ShimError
from thinc_shims.pytree import TreeDef

SECOND_DERIVATIVE = (
    "A hosted model has no second derivative: Thinc's backprop is Python code, which the host "
    "can't differentiate. Keep the model out of gradient penalties and Hessians."
)
NOT_EXPORTABLE = (
    "A hosted model is a Python callback, which can't be exported or put in a static graph. "
    "Save the host's weights, or export the Thinc model itself with thinc_shims.export."
)
NOT_BATCHABLE = (
    "A hosted model can't run under vmap or another function transform: it is a Python callback "
    "that takes one whole batch. Pass the batch itself, or loop over the mapped axis."
)


class HostCall(NamedTuple):
    """The description of a host's call, without its arrays."""

    treedef: TreeDef
    size: int  # The number of inputs. The host's weights come after them.
    training: bool

    @classmethod
    def of(
        cls, args: tuple, kwargs: dict[str, Any], is_tensor: Callable[[Any], bool], training: bool
    ) -> tuple["HostCall", list[Any]]:
        """Split the arguments of a call into its description and its tensors."""
        if kwargs:
            X: Any = ArgsKwargs(args, kwargs) if args else kwargs
        else:
            X = args[0] if len(args) == 1 else args
        refuse_sequences(X, "takes")
        tensors, treedef = pytree.flatten(X, is_tensor)
        return cls(treedef, len(tensors), bool(training)), tensors

    def unflatten(self, arrays: Sequence[Array], xp: Any) -> Any:
        """Make the model's input of copies, which its layers may change and keep."""
        return self.treedef.unflatten([for_thinc(array, xp) for array in arrays[: self.size]])


def refuse_sequences(obj: Any, verb: str) -> None:
    for leaf in pytree.leaves(obj, lambda x: isinstance(x, Ragged | Padded)):
        raise ShimError(
            f"A hosted model {verb} arrays, not a {type(leaf).__name__}. Chain it with a layer "
            "that converts, such as list2ragged, ragged2list or padded2list."
        )


def flatten_outputs(Y: Any) -> tuple[list[Array], TreeDef]:
    """Split a model's outputs into arrays and their structure."""
    refuse_sequences(Y, "returns")
    Y = pytree.map_leaves(lambda x: numpy.asarray(x) if isinstance(x, numpy.number) else x, Y)
    return pytree.flatten(Y, is_xp_array)
