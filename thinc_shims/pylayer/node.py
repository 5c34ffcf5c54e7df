"""One call of a PyLayer: the steps that are the same in every framework."""

import inspect
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from thinc_shims import pytree
from thinc_shims.errors import ShimError
from thinc_shims.pytree import TreeDef

from . import gradients
from .context import Context, ContextState
from .ops import TensorOps


class Arguments:
    """The arguments of `forward` by name, in the order of its parameters, defaults included."""

    def __init__(self, op: Any, args: Sequence, kwargs: dict[str, Any]) -> None:
        signature = inspect.signature(op.forward)
        try:
            bound = signature.bind(None, *args, **kwargs)
        except TypeError as error:
            raise ShimError(
                f"Can't call {op.__name__}.forward{signature}: {error}. It must be a static "
                "method that takes ctx, and then the arguments of the call."
            ) from None
        bound.apply_defaults()
        names: list[str] = []
        for name, parameter in signature.parameters.items():
            if parameter.kind is parameter.VAR_POSITIONAL:
                names += [f"{name}[{index}]" for index in range(len(bound.arguments[name]))]
            elif parameter.kind in (parameter.POSITIONAL_ONLY, parameter.POSITIONAL_OR_KEYWORD):
                names.append(name)
        self.positional = names[1:]
        self.values = {**dict(zip(names[1:], bound.args[1:], strict=True)), **bound.kwargs}

    def call(self, function: Callable, ctx: Context, changes: dict[str, Any]) -> Any:
        values = {**self.values, **changes}
        args = [values.pop(name) for name in self.positional]
        return function(ctx, *args, **values)


class Node:
    """The record of one call for `backward`, without the kept tensors.

    Those are the framework's to hold.
    """

    def __init__(self, op: Any, ops: TensorOps, ctx_state: ContextState) -> None:
        self.op = op
        self.ops = ops
        self.materialize = ctx_state.materialize
        self.arguments = TreeDef({})  # By name, those that hold tensors.
        self.inputs: list = []  # A TensorSpec for each
        self.outputs: list = []  # A TensorSpec for each
        self.differentiable: list[bool] = []  # For each output
        self.plain: dict[str, Any] = {}  # The attributes with no tensors
        self.state = TreeDef(None)  # What was saved, and the other attributes
        # For each kept tensor, its position among the inputs and then the outputs, or None.
        self.sources: list[int | None] = []
        self.trained: list[bool] = []  # For each kept tensor, whether it needs a gradient.

    def backward(self, kept: Sequence, d_outputs: Sequence) -> list:
        """Return each input's gradient or None, from each output's gradient or None."""
        op, ops = self.op, self.ops
        given = []
        for gradient, spec in zip(d_outputs, self.outputs, strict=True):
            if gradient is not None:
                given.append(ops.copy(gradient))
            else:
                given.append(ops.zeros(spec) if self.materialize else None)
        ctx_state = ContextState(op.__name__)
        pairs = zip(kept, self.trained, strict=True)
        copies = [ops.flagged(ops.copy(tensor), is_trained) for tensor, is_trained in pairs]
        ctx_state.saved, attributes = self.state.unflatten(copies)
        ctx = Context(ctx_state)
        for name, value in {**self.plain, **attributes}.items():
            setattr(ctx, name, value)
        gradients.check_signature(op, len(given))
        result = ops.convert(op.backward)(ctx, *given)
        return gradients.checked(op, ops, self.arguments, self.inputs, result)

    def spread(self, d_differentiable: Sequence) -> list:
        """List a gradient for each output, from one for each differentiable output."""
        remaining = iter(d_differentiable)
        return [next(remaining) if flag else None for flag in self.differentiable]

    def select(self, outputs: Sequence) -> list:
        """Keep the items that stand for differentiable outputs."""
        return [x for x, flag in zip(outputs, self.differentiable, strict=True) if flag]

    def merge(self, attached: Sequence, outputs: Sequence) -> list:
        """Return `outputs`, with `attached` in place of the differentiable ones."""
        pairs = zip(self.spread(attached), outputs, strict=True)
        return [old if new is None else new for new, old in pairs]

    def hidden(self, kept: Sequence) -> list:
        """List the kept tensors that depend on the inputs in a way that only `forward` knows."""
        pairs = zip(kept, self.sources, strict=True)
        return [x for x, source in pairs if source is None and self.ops.is_float(x)]

    def tracked(
        self, kept: Sequence, inputs: Sequence, outputs: Sequence, hidden: Sequence
    ) -> list:
        """Return `kept` as tensors that a second derivative can follow."""
        known, remaining = [*inputs, *outputs], iter(hidden)
        result = []
        for tensor, source in zip(kept, self.sources, strict=True):
            if source is not None:
                result.append(known[source])
            else:
                result.append(next(remaining) if self.ops.is_float(tensor) else tensor)
        return result

    def no_second_derivative(self) -> ShimError:
        return ShimError(
            f"Can't take a second derivative through {self.op.__name__}: its backward uses a "
            "tensor that forward computed but did not return. Save only inputs and outputs, "
            "and compute the rest from them in backward."
        )


class Autograd(TensorOps):
    """The link between a PyLayer and one framework's automatic differentiation.

    `forward` runs on tensors cut off from the gradient, and `attach` joins its outputs up. So it
    runs once, as ordinary code, and whatever it tells its context is known before the framework's
    custom gradient is set up. The frameworks' own contexts each lack something when traced.
    """

    def attach(self, node: Node, inputs: Sequence, outputs: Sequence, kept: Sequence) -> Sequence:
        """Return `outputs`, with `node.backward` leading from their gradients to the inputs'."""
        raise NotImplementedError


class PyLayerSupport:
    """The part of a framework's descriptor that serves PyLayers."""

    def __init__(self, autograd: Autograd | None = None) -> None:
        self._autograd = autograd

    def autograd(self) -> Autograd:
        """Return the `Autograd` for the mode that the framework is in now."""
        assert self._autograd is not None
        return self._autograd

    def unwrap(self, variable: Any, name: str) -> Any:
        """Return the tensor in an instance of the descriptor's `variable_types`."""
        raise NotImplementedError


def run_forward(
    op: Any, ops: TensorOps, arguments: Arguments
) -> tuple[Node, Any, list, list, list]:
    """Run `forward`, and return the node, the result, and the input, output and kept tensors."""
    name, is_argument, is_tensor = op.__name__, ops.is_argument, ops.is_tensor
    holders = _holding(arguments.values, is_argument)
    given, treedef = pytree.flatten(holders, is_argument)
    inputs = [ops.read(x, name) for x in given]
    if not inputs:
        raise ShimError(
            f"{name} got no tensors. Pass at least one, as it is or in a tuple, list, dict or "
            "dataclass. For a Thinc layer on Ragged or Padded data, use with_array."
        )
    trained = [ops.is_trained(tensor) for tensor in inputs]
    own = [ops.isolated(tensor) for tensor in inputs]
    versions = [ops.version(tensor) for tensor in own]
    ctx_state = ContextState(name)
    ctx = Context(ctx_state)
    with ops.untracked(name):
        changes = treedef.unflatten(own)
        result = arguments.call(ops.convert(op.forward), ctx, changes)
    outputs = pytree.leaves(result, is_tensor)
    if not outputs:
        raise ShimError(
            f"{name}.forward returned a {type(result).__name__} that holds no tensor of its "
            "inputs' framework, so no gradient could flow. Return such a tensor."
        )
    constants = pytree.leaves(ctx_state.constants, is_tensor)
    if any(_position(tensor, outputs) is None for tensor in constants):
        raise ShimError(
            f"{name}.forward marked a tensor as non-differentiable that it did not return. "
            "Give mark_non_differentiable the very tensors that are returned."
        )
    attributes = {key: x for key, x in vars(ctx).items() if x is not ctx_state}
    stored = _holding(attributes, is_tensor)
    for key, value in stored.items():
        if any(ops.is_traced(tensor) for tensor in pytree.leaves(value, is_tensor)):
            raise ShimError(
                f"{name}.forward keeps a tensor in ctx.{key} while it is being traced. Pass it "
                "to ctx.save_for_backward, and get it back from ctx.saved_tensor()."
            )
    kept, state = pytree.flatten((ctx_state.saved, stored), is_tensor)

    node = Node(op, ops, ctx_state)
    node.arguments = treedef
    node.inputs = [ops.spec(tensor) for tensor in inputs]
    node.outputs = [ops.spec(tensor) for tensor in outputs]
    node.differentiable = [ops.is_float(x) and _position(x, constants) is None for x in outputs]
    node.plain = {key: value for key, value in attributes.items() if key not in stored}
    node.state = state
    unchanged = [x if ops.version(x) == n else None for x, n in zip(own, versions, strict=True)]
    node.sources = [_position(tensor, [*unchanged, *outputs]) for tensor in kept]
    trained += [any(trained) and flag for flag in node.differentiable]
    places = [_position(tensor, [*own, *outputs]) for tensor in kept]
    node.trained = [place is not None and trained[place] for place in places]
    return node, result, inputs, outputs, kept


def _holding(values: dict[str, Any], wanted: Callable[[Any], bool]) -> dict[str, Any]:
    """Keep the values that hold a wanted leaf.

    Only these are rebuilt, so that the user's other lists and dicts stay the same objects.
    """
    return {name: value for name, value in values.items() if pytree.leaves(value, wanted)}


def _position(tensor: Any, tensors: Sequence) -> int | None:
    for index, other in enumerate(tensors):
        if other is tensor:
            return index
    return None


class UsedOutputs:
    """A record of which outputs got a gradient.

    Each output passes through a step of its own, which is skipped if the output is unused.
    """

    def __init__(self, node: Node) -> None:
        self.wanted = not node.materialize and sum(node.differentiable) > 1
        self.seen: set[int] = set()

    def watch(self, values: Sequence, hook: Callable[[Any, Callable[[], None]], Any]) -> list:
        """Pass each output through a step that notes when it gets a gradient.

        `hook(tensor, notify)` gives the tensor, and calls `notify` as its gradient is made.
        """
        if not self.wanted:
            return list(values)
        return [hook(x, partial(self.seen.add, i)) for i, x in enumerate(values)]

    def real(self, gradients: Sequence) -> list:
        """Put None in place of the gradients of the outputs that were not used."""
        seen = set(self.seen)
        self.seen.clear()
        return [x if index in seen or not seen else None for index, x in enumerate(gradients)]
