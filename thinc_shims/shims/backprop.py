"""The callback that a training pass returns."""

import functools
import operator
from itertools import repeat
from typing import Any

from thinc.types import ArgsKwargs

from thinc_shims import pytree
from thinc_shims.backend.builtin import VjpFunction
from thinc_shims.backend.contract import Backend
from thinc_shims.backend.tensors import full
from thinc_shims.errors import UNCHANGED, ShimError

from .loss_scale import LossScale
from .slots import Tape
from .weights import Weights


class Backprop:
    """A callback that checks `dY`, adds up the weights' gradients and returns the inputs'."""

    def __init__(
        self,
        weights: Weights,
        inputs: ArgsKwargs,
        outputs: Any,
        pullback: VjpFunction | None,
        scale: LossScale | None,
    ) -> None:
        self.weights = weights
        self.inputs = inputs
        self.outputs = outputs
        self.pullback = pullback  # It is None for an empty batch.
        self.scale = scale
        self.moves = weights.moves
        self.tape: Tape | None = Tape(weights.slots, weights.tapes)

    def __call__(
        self, d_outputs: Any, retain_graph: bool = False, share: float = 1.0
    ) -> ArgsKwargs:
        """Backpropagate. Any loss that the model adds itself counts `share` times."""
        if self.tape is None:
            raise ShimError(
                "This backprop has been called already, and its graph is freed. To call it "
                "again, pass retain_graph=True to wrap, or set it on the shim."
            )
        if self.moves != self.weights.moves:
            raise ShimError(
                "The model has moved to another device since this forward pass. Call the backprop "
                "before to_cpu or to_gpu."
            )
        backend = self.weights.backend
        outputs = self.outputs
        if isinstance(d_outputs, ArgsKwargs) and not isinstance(outputs, ArgsKwargs):
            outputs, d_outputs, retain_graph = self.weights.internals.backward_request(
                d_outputs, retain_graph
            )
        outputs, gradients = _checked(backend, outputs, d_outputs)
        given, weights = self.inputs, self.weights
        inputs = pytree.input_leaves(given, backend.is_tensor)
        d_inputs: Any = [None] * len(inputs)
        if self.pullback is not None and any(map(operator.is_not, gradients, repeat(None))):
            if weights.needs_fence:
                weights.internals.hand_over()
            pull = self.pullback
            if self.scale is not None:
                pull = functools.partial(self.scale.pull, weights.internals, pull)
            if self.tape.replaced:
                with self.tape.rewound(backend):
                    d_inputs, d_weights = pull(outputs, gradients, share, retain_graph)
            else:
                d_inputs, d_weights = pull(outputs, gradients, share, retain_graph)
            if d_weights:
                weights.accumulate(d_weights)
            if weights.needs_fence:
                weights.internals.hand_over()
        if any(map(operator.is_, d_inputs, repeat(None))):
            pairs = zip(inputs, d_inputs, strict=True)
            d_inputs = [full(backend, x.shape, 0) if dx is None else dx for x, dx in pairs]
        is_flat = len(given.args) == len(inputs) == len(d_inputs) and not given.kwargs
        if is_flat and all(map(operator.is_, given.args, inputs)):
            result = ArgsKwargs(tuple(d_inputs), {})
        else:
            result = pytree.replace(given, backend.is_tensor, d_inputs)
        if not retain_graph:
            self.tape.close()
            self.tape = self.pullback = self.inputs = self.outputs = None  # type: ignore[assignment]
        return result

    def __getstate__(self) -> dict[str, Any]:
        # spaCy's listeners keep their last backprop, and it is pickled with them. A graph can't be.
        return {"tape": None}


def _checked(backend: Backend, given: Any, d_outputs: Any) -> tuple[list[Any], list[Any]]:
    """List the output tensors, and for each a gradient of its shape or None."""
    is_tensor = backend.is_tensor
    if is_tensor(given) and is_tensor(d_outputs) and given.shape == d_outputs.shape:
        return [given], [d_outputs]
    outputs, gradients = [], []
    for name, output, gradient in pytree.match(given, d_outputs, backend.is_tensor):
        if gradient is not None and not backend.is_tensor(gradient):
            raise ShimError(
                f"{name} is a {type(gradient).__name__}, but the output there is an array of "
                f"shape {tuple(output.shape)}. Pass an array of that shape, or None."
            )
        if gradient is not None and gradient.shape != output.shape:
            raise ShimError(
                f"{name} has shape {tuple(gradient.shape)}, but the output has shape "
                f"{tuple(output.shape)}. Pass a gradient of the output's shape. "
                f"{UNCHANGED}"
            )
        outputs.append(output)
        gradients.append(gradient)
    return outputs, gradients
