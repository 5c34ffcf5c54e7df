"""Running a sequence layer over documents of any length, in bounded memory."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy
from thinc.model import Model
from thinc.types import Unserializable
from thinc.util import is_xp_array

from thinc_shims.arrays import Array, on
from thinc_shims.errors import ShimError
from thinc_shims.row_gradient import add_rows
from thinc_shims.shims.shim import EVALUATING

from .padding import split_rows

# Inference runs on about this many padded tokens at once. More gains nothing on a CPU.
BUDGET = 4096


class Settings(NamedTuple):
    size: int
    context: int
    may_pool: bool


class Window(NamedTuple):
    """A part of a document. The model reads `start:stop`, and `first:last` is kept."""

    doc: int
    start: int
    first: int
    last: int
    stop: int


def with_windows(layer: Model, size: int, context: int, may_pool: bool) -> Model:
    """Make a layer that runs `layer` over overlapping windows of each document.

    If `may_pool`, a model may give one row for a window, which then stands for each token.
    """
    if not 0 <= 2 * context < size:
        raise ShimError(f"max_length is {size}, and must be more than twice context, {context}.")
    return Model(
        f"with_windows({layer.name})",
        forward,
        init=init,
        layers=[layer],
        # The config decides these, also when a saved pipeline is loaded with overrides.
        attrs={"settings": Unserializable(Settings(size, context, may_pool))},
        dims={"nO": layer.get_dim("nO")},
    )


def init(model: Model, X: list[Array] | None = None, Y: Any = None) -> None:
    sample = [item[: model.attrs["settings"].obj.size] for item in X or () if len(item)]
    try:
        model.layers[0].initialize(sample or None)
    except ShimError as error:
        raise ShimError(
            f"{error}\nIn the config, `width` (the layer's nO) must be what the model returns, and "
            "its `args` must make it take the width of the layer before it."
        ) from error
    if sample:
        model.predict(sample)


def cut_windows(lengths: Iterable[int], size: int, overlap: int) -> Iterator[Window]:
    """Yield the windows of documents. Each of two neighbours keeps its half of their overlap."""
    before, after = overlap // 2, overlap - overlap // 2
    for doc, length in enumerate(lengths):
        first = 0
        while first < length:
            start = max(first - before, 0)
            stop = min(start + size, length)
            last = stop if stop == length else stop - after
            yield Window(doc, start, first, last, stop)
            first = last


def _groups(windows: list[Window]) -> Iterator[list[Window]]:
    """Yield groups of windows of about one length, which need little padding."""
    windows = sorted(windows, key=lambda window: window.start - window.stop)
    while windows:
        longest = windows[0].stop - windows[0].start
        # The count is a power of two, so that a backend that pads to one has no rows to add.
        count = 1 << max(BUDGET // longest, 1).bit_length() - 1
        yield windows[:count]
        windows = windows[count:]


def kept_rows(windows: Sequence[Window], margins: tuple[int, int] = (0, 0)) -> numpy.ndarray:
    """Find the rows that are kept, among those of all these windows in a row.

    `margins` are the numbers of further rows before and after each window.
    """
    sizes = numpy.array([w.stop - w.start + sum(margins) for w in windows])
    shifts = sizes.cumsum() - sizes + margins[0] - [w.start for w in windows]
    return _ranges([w.first for w in windows] + shifts, [w.last - w.first for w in windows])


def _ranges(starts: Any, sizes: Any) -> numpy.ndarray:
    """Join the ranges that have these starts and sizes."""
    ends = numpy.cumsum(sizes)
    return numpy.arange(ends[-1]) + numpy.repeat(starts - (ends - sizes), sizes)


def forward(model: Model, Xs: list[Array], is_train: bool) -> tuple[list[Array], Callable]:
    """Run on all windows. Rows move in whole batches, since on a GPU each move is a launch."""
    ops, layer, width = model.ops, model.layers[0], model.get_dim("nO")
    size, context, may_pool = model.attrs["settings"].obj
    lengths, shapes = list(map(len, Xs)), [X.shape for X in Xs]
    windows, offsets = list(cut_windows(lengths, size, 2 * context)), numpy.cumsum([0, *lengths])
    rows = ops.alloc2f(sum(lengths), width)
    backprop_windows, is_pooled = None, False
    # A pass with a backprop is one call, because statistics and regularizers count once for each.
    for group in filter(None, [windows] if is_train or EVALUATING.get() else _groups(windows)):
        outputs, backprop_windows = layer([Xs[w.doc][w.start : w.stop] for w in group], is_train)
        is_pooled, counts = is_xp_array(outputs), [w.last - w.first for w in group]
        if is_pooled and not may_pool:
            raise ShimError(
                f"Layer {layer.name!r} returned one row for each document. A token encoder must "
                "return (batch, steps, width)."
            )
        sources = numpy.arange(len(group)).repeat(counts) if is_pooled else kept_rows(group)
        targets = _ranges([offsets[w.doc] + w.first for w in group], counts)
        joined = outputs if is_pooled else ops.xp.concatenate(outputs)
        rows[on(ops.xp, targets)] = joined[on(ops.xp, sources)]

    def backprop(dYs: list[Array]) -> list[Array]:
        if backprop_windows is None:
            return [model.ops.alloc(shape) for shape in shapes]
        xp, sizes = model.ops.xp, [w.stop - w.start for w in windows]
        if [len(dY) for dY in dYs] != lengths:
            raise ShimError(f"The gradient must have one row of {width} for each token.")
        d_rows = xp.concatenate([dY for dY in dYs if len(dY)])
        if is_pooled:
            counts = xp.asarray([w.last - w.first for w in windows], "int32")
            given: Any = model.ops.reduce_sum(model.ops.as_contig(d_rows, "float32"), counts)
        else:
            d_outputs = model.ops.alloc2f(sum(sizes), width)
            d_outputs[on(xp, kept_rows(windows))] = d_rows
            given = split_rows(d_outputs, sizes)
        d_inputs = xp.concatenate(backprop_windows(given))
        if len(d_inputs) > sum(lengths):  # Where windows overlap, their gradients add.
            places = on(xp, _ranges([offsets[w.doc] + w.start for w in windows], sizes))
            terms, d_inputs = d_inputs, model.ops.alloc((sum(lengths), *d_inputs.shape[1:]))
            add_rows(d_inputs, places, terms)
        return split_rows(d_inputs, lengths)

    return split_rows(rows, lengths), backprop
