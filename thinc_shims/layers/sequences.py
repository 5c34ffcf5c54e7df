"""A layer over sequences of different lengths, around a model that takes a padded batch."""

import itertools
import warnings
from collections.abc import Callable, Iterable
from typing import Any

from thinc.model import Model
from thinc.types import ArgsKwargs, Padded, Ragged, Unserializable
from thinc.util import is_xp_array

from thinc_shims import pytree
from thinc_shims.arrays import Array, module_of
from thinc_shims.backend.contract import MASKED
from thinc_shims.devices import device_of
from thinc_shims.errors import ShimError
from thinc_shims.shims.error_context import ErrorContext
from thinc_shims.shims.shim import settings_of

from . import wrapper
from .length_groups import costs, length_groups
from .padding import (
    MIN_LENGTH,
    Batch,
    Padding,
    check_items,
    check_length,
    items_of,
    padded_length,
)


def wrap_sequences(
    model: Any,
    *,
    nI: int | None = None,
    nO: int | None = None,
    dropout: float | None = None,
    max_length: int | None = None,
    retain_graph: bool = False,
    strict: bool = True,
    mixed_precision: bool | str = False,
    grad_scaler: Any = None,
    jit_compile: bool = False,
    lr_scale: float | None = None,
    stop_gradient: bool = False,
    group_by_length: bool = False,
    vmap: bool = True,
) -> Model[Any, Any]:
    """Map a list of 2-d arrays, a `Ragged` or a `Padded` through `model(padded, mask)`.

    The mask is True at real steps. The first array that the model returns is the output: one of
    shape (batch, steps, nO) comes back in the form of the input, and one of shape (batch, nO) as
    it is. With `max_length`, longer items are refused and no batch is padded further. With
    `group_by_length`, items of like length run together, in as many calls as save time. The other
    options are those of `wrap`.
    """
    if group_by_length not in (True, False):
        raise ShimError(f"group_by_length must be True or False, not {group_by_length!r}.")
    layer = wrapper.wrap(
        model,
        nI=nI,
        nO=nO,
        dropout=dropout,
        retain_graph=retain_graph,
        strict=strict,
        mixed_precision=mixed_precision,
        grad_scaler=grad_scaler,
        jit_compile=jit_compile,
        lr_scale=lr_scale,
        stop_gradient=stop_gradient,
        vmap=vmap,
    )
    # These are options of the instance, which loading must not replace with the saved one's.
    layer.attrs["group_by_length"] = Unserializable(bool(group_by_length))
    layer.attrs["max_length"] = Unserializable(wrapper.checked_size("max_length", max_length))
    layer.replace_callbacks(forward, init=init)
    return layer


def init(model: Model, X: Any = None, Y: Any = None) -> None:
    items = [] if X is None else items_of(X, "X")
    if not items and model.has_dim("nI"):
        X = items = [model.ops.alloc2f(2, model.get_dim("nI"))]
    if items:
        _check_padding(model, max(items, key=len))
        wrapper.init(model, X)


def _check_padding(model: Model, item: Array) -> None:
    shim = wrapper.shim_of(model)
    if shim.module is None or not len(item):
        return
    # The second item is just long enough to fall into another bucket.
    steps = min(MIN_LENGTH + 1, model.attrs["max_length"].obj or MIN_LENGTH + 1)
    short, long = item[:3], item[module_of(item).arange(steps) % len(item)]
    try:
        with shim.initializing():
            alone, padded = model.predict([short])[0], model.predict([short, long])[0]
    except ShimError:
        return  # The model doesn't take these lengths.
    if alone.shape != padded.shape:
        raise ShimError(
            f"{shim.label}: the output's width follows the length. For one number at each step, "
            "return (batch, steps, 1)."
        )
    if alone.size and abs(alone - padded).max() > 0.02 * abs(alone).max():
        warnings.warn(
            f"{shim.label}: an item's output changes with the other items in its batch. Pass the "
            "mask to each layer that mixes steps, and zero the padding before a convolution.",
            stacklevel=4,
        )


def forward(model: Model, X: Any, is_train: bool) -> tuple[Any, Callable]:
    with ErrorContext(wrapper.shim_of(model)):
        batch, is_grouped = Batch(X, "X"), getattr(model.attrs.get("group_by_length"), "obj", False)
        groups = _groups(model, batch.items, is_train) if is_grouped else []
    if len(groups) > 1:
        return _forward_groups(model, batch, groups, is_train)
    return _forward_padded(model, batch, is_train)


def _groups(model: Model, items: list[Array], is_train: bool) -> list[list[int]]:
    """List the indices of the items that run together, or nothing if all of them must."""
    shim = wrapper.shim_of(model)
    is_train = is_train and not settings_of(shim).stop_gradient
    # A BatchNorm's statistics are those of the whole batch, and move once in a step.
    if not items or (is_train and (shim.backend.is_lazy() or shim.weights.statistics)):
        return []
    limit = model.attrs["max_length"].obj
    lengths = [len(item) for item in items]
    check_length(max(lengths), limit)
    filled = [index for index, length in enumerate(lengths) if length]
    steps = [padded_length(lengths[i], shim.backend.compiles_shapes, limit) for i in filled]
    groups = length_groups(steps, costs(is_train, device_of(items[0]) is not None)) if steps else []
    groups = [[filled[index] for index in group] for group in groups]
    for group in groups[-1:]:  # Empty items take no row.
        group += [index for index, length in enumerate(lengths) if not length]
    return groups


def _forward_groups(
    model: Model, batch: Batch, groups: list[list[int]], is_train: bool
) -> tuple[Any, Callable]:
    X, items = batch.given, batch.items
    shim, lengths = wrapper.shim_of(model), [len(item) for item in items]
    with ErrorContext(shim):
        check_items(items, lengths, "X", items[groups[0][0]].shape[1:])
    parts = [Batch([items[index] for index in group], "X") for group in groups]
    results = [_forward_padded(model, part, is_train) for part in parts]
    backprops, is_pooled = [backprop for _, backprop in results], is_xp_array(results[0][0])

    def ordered(parts: Iterable[Any]) -> list[Array]:
        found = dict(zip(itertools.chain(*groups), itertools.chain(*parts), strict=True))
        return [found[index] for index in range(len(items))]

    Ys = ordered(Y for Y, _ in results)
    features = Ys[groups[0][0]].shape[not is_pooled :]
    if any(Y.shape[not is_pooled :] != features for Y in Ys):
        raise ShimError(f"{shim.label}: the output's width follows the length.")

    def backprop(dY: Any) -> Any:
        if settings_of(shim).stop_gradient:
            return wrapper.zeros_like(X)
        with ErrorContext(shim):  # All of it is checked before any group adds its gradients.
            if is_pooled:
                _check_pooled(dY, (len(items), *features))
            else:
                check_items(dY := Batch(dY, "dY", batch).items, lengths, "dY", features)
        # The model's own losses, such as Keras's regularizers, count once for the whole batch.
        counts = [sum(lengths[index] > 0 for index in group) for group in groups]
        dXs = [
            each(dY[group] if is_pooled else [dY[i] for i in group], count / sum(counts))
            for each, group, count in zip(backprops, groups, counts, strict=True)
        ]
        return batch.of_items(ordered(dXs))

    return module_of(Ys[0]).stack(Ys) if is_pooled else batch.of_items(Ys), backprop


def _check_pooled(dY: Any, shape: tuple[int, ...]) -> None:
    if (found := getattr(dY, "shape", type(dY).__name__)) != shape:
        raise ShimError(f"dY must be an array of shape {shape}, not {found}.")


def _forward_padded(model: Model, batch: Batch, is_train: bool) -> tuple[Any, Callable]:
    """Run the model once. The backprop also takes this call's share of the whole batch."""
    shim, X, items = wrapper.shim_of(model), batch.given, batch.items
    backend, is_fixed = shim.backend, settings_of(shim).stop_gradient
    is_train = is_train and not is_fixed
    with ErrorContext(shim):
        if not items:
            return _forward_nothing(model, X)
        if not any(map(len, items)) and model.has_dim("nI"):
            items = [model.ops.alloc2f(0, model.get_dim("nI"))] * len(items)
        bucket_steps = backend.compiles_shapes
        # Padding rows would count in a BatchNorm's statistics, even in one that takes the mask.
        bucket_rows = bucket_steps and not (
            is_train and (backend.is_lazy() or shim.weights.statistics)
        )
        padding = Padding(batch, bucket_rows, bucket_steps, model.attrs["max_length"].obj)
        marker = {MASKED: True} if backend.passes_masks else {}
        inputs = ArgsKwargs((padding.pad(items, "X"), padding.mask), marker)
        # Without any steps, the model runs only to show the shape of its output.
        outputs, backprop_padded = wrapper.forward(model, inputs, is_train and bool(padding.filled))
        output = _first_array(outputs, padding, model.maybe_get_dim("nO"))
    shape, is_pooled = output.shape, output.ndim == 2
    arrays, treedef = pytree.flatten(outputs, is_xp_array)
    others = [None] * (len(arrays) - 1)
    padded_shape = inputs.args[0].shape

    def backprop(dY: Any, *share: float) -> Any:
        if is_fixed:
            return wrapper.zeros_like(X)
        if is_train and not padding.filled:
            return padding.unpad(model.ops.alloc(padded_shape))
        with ErrorContext(shim):
            if not is_pooled:
                gradient = padding.pad(Batch(dY, "dY", batch).items, "dY", shape[2:])
            else:
                _check_pooled(dY, (len(padding.lengths), shape[1]))
                gradient = padding.to_rows(dY)
        d_outputs = treedef.unflatten([gradient, *others])
        return padding.unpad(backprop_padded(d_outputs, *share).args[0])

    return padding.to_items(output) if is_pooled else padding.unpad(output), backprop


def _forward_nothing(model: Model, X: Any) -> tuple[Any, Callable]:
    """Map a batch of no items to another, or to no rows where the model is known to pool."""
    if model.has_dim("nI"):
        probe, _ = forward(model, [model.ops.alloc2f(0, model.get_dim("nI"))], False)
        features = probe.shape[1:] if is_xp_array(probe) else probe[0].shape[1:]
    else:
        probe, features = None, (model.maybe_get_dim("nO") or 0,)
    if is_xp_array(probe):
        Y = model.ops.alloc((0, *features))
    elif isinstance(X, Ragged):
        Y = Ragged(model.ops.alloc((0, *features)), X.lengths)
    elif isinstance(X, Padded):
        Y = Padded(model.ops.alloc((len(X.data), 0, *features)), X.size_at_t, X.lengths, X.indices)
    else:
        Y = []
    return Y, lambda _dY: X


def _first_array(outputs: Any, padding: Padding, nO: int | None) -> Array:
    output = next(iter(pytree.leaves(outputs, is_xp_array)), None)
    rows, steps = padding.mask.shape
    if output is None or output.ndim < 2 or len(output) != rows:
        is_valid = False
    else:
        is_valid = output.shape[1] == (steps if output.ndim > 2 else nO or output.shape[1])
    if not is_valid:
        raise ShimError(
            f"For {rows} rows of {steps} steps the model returned "
            f"{getattr(output, 'shape', 'no array')}. It must return ({rows}, {steps}, nO), "
            f"or ({rows}, {nO or 'nO'})."
        )
    return output
