"""What a pass changes, and what its gradient reaches."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import numpy
import xxhash

from thinc_shims import pytree, rng
from thinc_shims.arrays import Array, aligned_copy, is_float, module_of, on
from thinc_shims.tree import Weight, WrappedWeight

from . import nesting
from .example import Example, noise
from .inventory import PlainArray, inventory
from .nesting import Flat
from .tracer import Trace, tracing

# The noise is large, so that it passes thresholds and running extremes.
_SCALE = 10


@dataclasses.dataclass
class Effects:
    """What one pass of a model gave, held, changed and reached with its gradient."""

    outputs: Flat
    held: dict[str, Weight]
    """The variables as they were before the pass, with those that it made."""

    constants: dict[str, Array]
    drawn: dict[str, Array]
    """The global random states that it drew from."""

    changed: set[str]
    changed_inputs: set[int]
    added_losses: list[str]
    loss: int | None = None
    reached: set[str] = dataclasses.field(default_factory=set)
    reached_inputs: set[int] = dataclasses.field(default_factory=set)
    other_shapes: list[tuple[int, ...]] | None = None
    """The shapes of the outputs for other values."""


def observe(example: Example, choose_loss: Callable[[Flat], int | None]) -> Effects:
    """Find the effects of a pass on the example, and of one on noise.

    Noise is tried too, because a write may leave the example's values as they were.
    """
    effects = _observe(example, example.copies(), choose_loss)
    # A model may refuse noise, such as floats that stand for ids or lengths.
    with _scrambled(inventory(example.model)), contextlib.suppress(Exception):
        other = _observe(example, noise(example.arrays, _SCALE), lambda _: effects.loss)
        effects.changed |= other.changed
        effects.changed_inputs |= other.changed_inputs
        effects.reached |= other.reached
        effects.reached_inputs |= other.reached_inputs
        shapes = [array.shape for array in other.outputs.arrays]
        if [*map(len, shapes)] == [array.ndim for array in effects.outputs.arrays]:
            effects.other_shapes = shapes
    return effects


def _observe(
    example: Example, inputs: list[Array], choose_loss: Callable[[Flat], int | None]
) -> Effects:
    held, states = inventory(example.model), rng.process_arrays()
    digests = {path: _digest(each.value) for path, each in held.items()}
    given = [array.copy() for array in inputs]
    with tracing(example.model) as trace:
        outputs, Y, backprop = example.run(given)
        after = inventory(example.model)
        written = {key for model_trace in trace.models.values() for key in model_trace.written}
        effects = Effects(
            outputs,
            held | {path: each for path, each in after.items() if path not in held},
            {
                where + x: y
                for where, model_trace in trace.models.items()
                for x, y in model_trace.constants.items()
            },
            {
                name: state
                for name, state in rng.process_arrays().items()
                if not numpy.array_equal(state, states.get(name, ()))
            },
            {
                path
                for path, each in after.items()
                if digests.get(path) != _digest(each.value)
                or each.identity != held[path].identity
                or (isinstance(each, WrappedWeight) and id(each.slot.handle) in written)
            },
            _changed_inputs(inputs, given, trace),
            [
                f"{where}losses"
                for where, model_trace in trace.models.items()
                if model_trace.adds_loss
            ],
        )
        for where, model_trace in trace.models.items():
            for path in (where + name for name in sorted(model_trace.written_constants)):
                effects.held[path] = PlainArray(path, "transient", effects.constants.pop(path))
                effects.changed.add(path)
        if example.training:
            effects.loss = choose_loss(outputs)
            dY = _gradient(effects, Y, nesting.mask_of(example.structure, inputs))
            _follow(effects, example, backprop(dY), trace)
    return effects


def _digest(array: Array) -> tuple[Any, ...]:
    data = numpy.ascontiguousarray(on(numpy, array)).reshape(-1)
    if data.dtype.hasobject:  # A variable of strings has pointers for bytes.
        return array.shape, *data.tolist()
    return array.shape, xxhash.xxh3_128_digest(data.view("uint8").data)


def _changed_inputs(inputs: list[Array], given: list[Array], trace: Trace) -> set[int]:
    """Return the positions of the inputs that the pass wrote to.

    A wrapped model writes to its own copy of an input, which is known here by its values.
    """
    changed = {i for i, array in enumerate(given) if _digest(array) != _digest(inputs[i])}
    for position, value in (
        x for model_trace in trace.models.values() for x in model_trace.written_inputs
    ):
        equal = [
            index
            for index, array in enumerate(inputs)
            if array.shape == value.shape
            and is_float(array.dtype) == is_float(value.dtype)
            and _digest(array.astype(value.dtype)) == _digest(value)
        ]
        changed |= {position} if position in equal else set(equal[:1])
    return changed


@contextlib.contextmanager
def _scrambled(held: dict[str, Weight]) -> Iterator[None]:
    """Put other values in the buffers, which training may have brought to rest."""
    generator = numpy.random.default_rng(1)
    with contextlib.ExitStack() as stack:
        for each in held.values():
            if each.kind in ("buffer", "transient") and is_float(each.value.dtype):
                stack.callback(each.replace, aligned_copy(each.value))
                values = numpy.asarray(generator.uniform(0.5, 1, each.value.shape))
                each.replace(aligned_copy(on(module_of(each.value), values), each.value.dtype))
        yield


def _gradient(effects: Effects, Y: Any, mask: Array | None) -> Any:
    """Make `dY`: NaN for the loss, or for all floats, because no weight of zero stops that."""
    arrays = [
        module_of(array).full_like(array, numpy.nan)
        if is_float(array.dtype) and effects.loss in (None, index)
        else None
        for index, array in enumerate(effects.outputs.arrays)
    ]
    for batch in nesting.find_nodes(effects.outputs.structure, nesting.Sequences):
        if batch.mask is not None:
            arrays[batch.mask] = effects.outputs.arrays[batch.mask]
        if arrays[batch.data] is None:
            arrays[batch.data] = effects.outputs.arrays[batch.data] * 0
    return nesting.unflatten(effects.outputs.structure, arrays, mask, like=Y)


def _follow(effects: Effects, example: Example, dX: Any, trace: Trace) -> None:
    def flows(gradient: Any) -> bool:
        return gradient is not None and (not trace.is_cut or bool(gradient.any()))

    for path, each in inventory(example.model).items():
        # A framework gives no gradient to a weight that the outputs don't depend on.
        gradient = each.gradient() if each.kind == "trainable" else None
        if flows(gradient) or (isinstance(each, WrappedWeight) and gradient is not None):
            effects.reached.add(path)
    found = _by_position(example.structure, dX)
    for index, array in enumerate(example.arrays):
        if is_float(array.dtype) and flows(found.get(index)):
            effects.reached_inputs.add(index)


def _by_position(structure: Any, dX: Any) -> dict[int, Array]:
    if dX is None:
        return {}
    if isinstance(structure, nesting.Leaf):
        return {structure.index: dX} if getattr(dX, "size", 0) else {}
    if isinstance(structure, nesting.Sequences):
        return {} if isinstance(dX, list) and not dX else {structure.data: nesting.pad(dX)[0]}
    given = pytree.children(dX) or {}
    items = (pytree.children(structure) or {}).items()
    return {i: x for key, item in items for i, x in _by_position(item, given.get(key)).items()}
