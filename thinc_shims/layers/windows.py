"""Running a sequence layer over documents of any length, in bounded memory."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from thinc.model import Model
from thinc.types import Unserializable
from thinc.util import is_xp_array

from thinc_shims.arrays import Array
from thinc_shims.errors import ShimError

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


def forward(model: Model, Xs: list[Array], is_train: bool) -> tuple[list[Array], Callable]:
    ops, layer, width = model.ops, model.layers[0], model.get_dim("nO")
    size, context, _ = model.attrs["settings"].obj
    windows = list(cut_windows(map(len, Xs), size, 2 * context))
    Ys = [ops.alloc2f(len(X), width) for X in Xs]
    backprop_windows, is_pooled = None, False
    # Training is one call, because statistics and regularizers count once for each.
    for group in filter(None, [windows] if is_train else _groups(windows)):
        outputs, backprop_windows = layer([Xs[w.doc][w.start : w.stop] for w in group], is_train)
        is_pooled = is_xp_array(outputs)
        if is_pooled and not model.attrs["settings"].obj.may_pool:
            raise ShimError(
                f"Layer {layer.name!r} returned one row for each document. A token encoder must "
                "return (batch, steps, width)."
            )
        for w, Y in zip(group, outputs, strict=True):
            Ys[w.doc][w.first : w.last] = (
                Y if is_pooled else Y[w.first - w.start : w.last - w.start]
            )
    shapes = [X.shape for X in Xs]

    def backprop(dYs: list[Array]) -> list[Array]:
        dXs = [ops.alloc(shape) for shape in shapes]
        if backprop_windows is None:
            return dXs
        padded = [ops.alloc2f(w.stop - w.start, width) for w in windows]
        for w, dY in zip(windows, padded, strict=True):
            dY[w.first - w.start : w.last - w.start] = dYs[w.doc][w.first : w.last]
        given = ops.xp.stack([dY.sum(axis=0) for dY in padded]) if is_pooled else padded
        for w, dX in zip(windows, backprop_windows(given), strict=True):
            dXs[w.doc][w.start : w.stop] += dX
        return dXs

    return Ys, backprop
