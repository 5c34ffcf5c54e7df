"""The callback that a training pass returns."""

import contextlib
from typing import Any

from thinc.types import ArgsKwargs

from thinc_shims import pytree
from thinc_shims.backend.builtin import VjpFunction
from thinc_shims.backend.contract import Backend
from thinc_shims.backend.tensors import full
from thinc_shims.errors import ShimError

from .loss_scale import LossScale
from .slots import Tape
from .weights import Weights

_AS_IT_IS = contextlib.nullcontext()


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
        inputs = pytree.leaves(self.inputs, backend.is_tensor)
        d_inputs: Any = [None] * len(inputs)
        if self.pullback is not None and any(gradient is not None for gradient in gradients):
            if self.weights.needs_fence:
                backend.fence()
            with self.tape.rewound(backend) if self.tape.replaced else _AS_IT_IS:
                if self.scale is None:
                    d_inputs, d_weights = self.pullback(outputs, gradients, share, retain_graph)
                else:
                    d_inputs, d_weights = self.scale.pull(
                        self.weights.internals,
                        self.pullback,
                        outputs,
                        gradients,
                        share,
                        retain_graph,
                    )
            if d_weights:
                self.weights.accumulate(d_weights)
            if self.weights.needs_fence:
                backend.fence()
        filled = [
            full(backend, tensor.shape, 0) if gradient is None else gradient
            for tensor, gradient in zip(inputs, d_inputs, strict=True)
        ]
        given = self.inputs
        if len(given.args) == len(inputs) == 1 and given.args[0] is inputs[0] and not given.kwargs:
            result = ArgsKwargs((filled[0],), {})
        else:
            result = pytree.replace(given, backend.is_tensor, filled)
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
                "Nothing was changed."
            )
        outputs.append(output)
        gradients.append(gradient)
    return outputs, gradients
