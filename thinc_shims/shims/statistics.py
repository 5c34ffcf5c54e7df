"""Snapshots of a model's running statistics, with which to undo what a bad batch did to them."""

from ..arrays import FLOAT32, Array, aligned_copy, is_float, module_of, on
from ..devices import device_of
from .slots import replace_value
from .weights import Weights

# By path, because a model may put a new tensor in a buffer's place.
Snapshot = dict[str, Array]


def snapshot(weights: Weights) -> Snapshot:
    return {weights.slots[slot]: weights.read(slot).copy() for slot in weights.statistics}


def restore(weights: Weights, saved: Snapshot, only_spoilt: bool = False) -> list[str]:
    """Put back those that changed, or only those that are no longer finite, and name them."""
    if not saved or (only_spoilt and _are_finite(weights)):
        return []
    restored = []
    for path, value in saved.items():
        if (slot := weights.paths.get(path)) is None:
            continue
        now = weights.read(slot)
        xp = module_of(now)
        if only_spoilt and not (is_float(now.dtype) and _is_spoilt(now, value)):
            continue
        if not xp.array_equal(now, on(xp, value), equal_nan=is_float(now.dtype)):
            replace_value(weights.backend, slot, aligned_copy(value))
            restored.append(path)
    return restored


def _are_finite(weights: Weights) -> bool:
    """All at once, since on a GPU the host waits for each answer."""
    arrays = [weights.read(slot) for slot in weights.statistics]
    floats = [x.ravel().astype(FLOAT32, copy=False) for x in arrays if is_float(x.dtype)]
    if len(set(map(device_of, floats))) != 1:
        return not floats
    xp = module_of(floats[0])
    return bool(xp.isfinite(xp.concatenate(floats)).all())


def _is_spoilt(now: Array, before: Array) -> bool:
    # Some buffers start at infinity, such as an observed minimum.
    return not module_of(now).isfinite(now).all() and module_of(before).isfinite(before).all()
