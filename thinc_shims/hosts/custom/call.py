"""One call of a PyLayer: the steps that are the same in every framework."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

from ... import structures
from ...errors import ShimError
from . import gradients
from .context import Context, Notes
from .framework import Framework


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


class Call:
    """What `backward` needs, but for the kept tensors, which are the framework's to hold."""

    def __init__(self, op: Any, framework: Framework, notes: Notes) -> None:
        self.op = op
        self.framework = framework
        self.materialize = notes.materialize
        self.arguments: dict[str, Any] = {}  # Those with tensors, which are left out.
        self.inputs: list = []  # Templates
        self.outputs: list = []  # Templates
        self.differentiable: list[bool] = []  # For each output
        self.plain: dict[str, Any] = {}  # The attributes with no tensors
        self.state: Any = None  # What was saved, and the other attributes, without the tensors
        # For each kept tensor, its position among the inputs and then the outputs, or None.
        self.sources: list[int | None] = []

    def backward(self, kept: Sequence, d_outputs: Sequence) -> list:
        """The gradient of each input, or None, from that of each output, or None."""
        op, framework = self.op, self.framework
        given = []
        for gradient, template in zip(d_outputs, self.outputs, strict=True):
            if gradient is not None:
                given.append(framework.copy(gradient))
            else:
                given.append(framework.zeros(template) if self.materialize else None)
        notes = Notes(op.__name__)
        copies = [framework.copy(tensor) for tensor in kept]
        notes.saved, attributes = structures.replace(self.state, structures.is_gap, copies)
        ctx = Context(notes)
        for name, value in {**self.plain, **attributes}.items():
            setattr(ctx, name, value)
        gradients.check_signature(op, len(given))
        result = framework.convert(op.backward)(ctx, *given)
        return gradients.checked(op, framework, self.arguments, self.inputs, result)

    def spread(self, d_differentiable: Sequence) -> list:
        """One gradient for each output, from one for each differentiable output."""
        remaining = iter(d_differentiable)
        return [next(remaining) if flag else None for flag in self.differentiable]

    def select(self, outputs: Sequence) -> list:
        return [x for x, flag in zip(outputs, self.differentiable, strict=True) if flag]

    def merge(self, attached: Sequence, outputs: Sequence) -> list:
        """`outputs`, with `attached` for the differentiable ones."""
        pairs = zip(self.spread(attached), outputs, strict=True)
        return [old if new is None else new for new, old in pairs]

    def hidden(self, kept: Sequence) -> list:
        """The kept tensors that depend on the inputs in a way that only `forward` knows."""
        pairs = zip(kept, self.sources, strict=True)
        return [x for x, source in pairs if source is None and self.framework.is_float(x)]

    def tracked(
        self, kept: Sequence, inputs: Sequence, outputs: Sequence, hidden: Sequence
    ) -> list:
        """`kept` as tensors that a second derivative can follow."""
        known, remaining = [*inputs, *outputs], iter(hidden)
        result = []
        for tensor, source in zip(kept, self.sources, strict=True):
            if source is not None:
                result.append(known[source])
            else:
                result.append(next(remaining) if self.framework.is_float(tensor) else tensor)
        return result

    def no_second_derivative(self) -> ShimError:
        return ShimError(
            f"Can't take a second derivative through {self.op.__name__}: its backward uses a "
            "tensor that forward computed but did not return. Save only inputs and outputs, "
            "and compute the rest from them in backward."
        )


def forward(
    op: Any, framework: Framework, arguments: Arguments
) -> tuple[Call, Any, list, list, list]:
    """The record of the call, its result, and its input, output and kept tensors."""
    name, is_argument, is_tensor = op.__name__, framework.is_argument, framework.is_tensor
    holders = _holding(arguments.values, is_argument)
    inputs = [framework.read(x, name) for x in structures.leaves(holders, is_argument)]
    if not inputs:
        raise ShimError(
            f"{name} got no tensors. Pass at least one, as it is or in a tuple, list, dict or "
            "dataclass. For a Thinc layer on Ragged or Padded data, use with_array."
        )
    own = [framework.detach(tensor) for tensor in inputs]
    versions = [framework.version(tensor) for tensor in own]
    notes = Notes(name)
    ctx = Context(notes)
    with framework.untracked(name):
        changes = structures.replace(holders, is_argument, own)
        result = arguments.call(framework.convert(op.forward), ctx, changes)
    outputs = structures.leaves(result, is_tensor)
    if not outputs:
        raise ShimError(
            f"{name}.forward returned a {type(result).__name__} that holds no tensor of its "
            "inputs' framework, so no gradient could flow. Return such a tensor."
        )
    constants = structures.leaves(notes.constants, is_tensor)
    if any(_position(tensor, outputs) is None for tensor in constants):
        raise ShimError(
            f"{name}.forward marked a tensor as non-differentiable that it did not return. "
            "Give mark_non_differentiable the very tensors that are returned."
        )
    attributes = {key: x for key, x in vars(ctx).items() if x is not notes}
    stored = _holding(attributes, is_tensor)
    for key, value in stored.items():
        if any(framework.is_traced(tensor) for tensor in structures.leaves(value, is_tensor)):
            raise ShimError(
                f"{name}.forward keeps a tensor in ctx.{key} while it is being traced. Pass it "
                "to ctx.save_for_backward, and get it back from ctx.saved_tensor()."
            )
    kept = structures.leaves((notes.saved, stored), is_tensor)

    call = Call(op, framework, notes)
    call.arguments = structures.hollow(holders, is_argument)
    call.inputs = [framework.template(tensor) for tensor in inputs]
    call.outputs = [framework.template(tensor) for tensor in outputs]
    call.differentiable = [
        framework.is_float(x) and _position(x, constants) is None for x in outputs
    ]
    call.plain = {key: value for key, value in attributes.items() if key not in stored}
    call.state = structures.hollow((notes.saved, stored), is_tensor)
    unchanged = [
        x if framework.version(x) == n else None for x, n in zip(own, versions, strict=True)
    ]
    call.sources = [_position(tensor, [*unchanged, *outputs]) for tensor in kept]
    return call, result, inputs, outputs, kept


def _holding(values: dict[str, Any], wanted: Callable[[Any], bool]) -> dict[str, Any]:
    """Only these are rebuilt, so that the user's other lists and dicts stay the same objects."""
    return {name: value for name, value in values.items() if structures.leaves(value, wanted)}


def _position(tensor: Any, tensors: Sequence) -> int | None:
    for index, other in enumerate(tensors):
        if other is tensor:
            return index
    return None
