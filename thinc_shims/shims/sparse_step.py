"""The step of a wrapped model's sparse table: reading its touched rows, and writing them back."""

from typing import Any

from thinc_shims.arrays import FLOAT32, Array, aligned_copy, aligned_empty, is_plain
from thinc_shims.devices import device_of, moved
from thinc_shims.errors import ShimError
from thinc_shims.optimizers.groups import ParamGroup
from thinc_shims.optimizers.sparse import RowAverages
from thinc_shims.optimizers.step import Update
from thinc_shims.row_gradient import RowGradient

from .slots import Slot, Tape
from .weights import Weights


def row_update(weights: Weights, slot: Slot, gradient: RowGradient, group: ParamGroup) -> Update:
    """Put the touched rows of a table in the optimizer's form."""
    before = weights.internals.read_rows(slot.handle, gradient)
    if before is None or slot in weights.overlapping():
        raise ShimError(
            f"{weights.slots[slot]!r} was resized after its backprop, or is a view of another "
            "weight. A sparse step can take neither."
        )
    if before.dtype != FLOAT32:
        before = slot.float32(weights.read(slot))[moved(gradient.rows, device_of(before))]
    device = device_of(before)
    rows, values = moved(gradient.rows, device), moved(gradient.values, device)
    before = before if is_plain(before) else aligned_copy(before)
    result = aligned_empty(before.shape, FLOAT32, device)
    gradient = RowGradient(rows, values, gradient.shape, True)
    return Update(slot.key, before, values, result, group, gradient)


def store_rows(weights: Weights, optimizer: Any, slot: Slot, update: Update) -> None:
    """Write the stepped rows into the table, and bring its averages up to date."""
    assert update.sparse is not None
    rows = update.sparse.rows
    if (averages := optimizer.averages) is not None:
        if not isinstance(average := averages.get(slot.key), RowAverages):
            average = averages[slot.key] = RowAverages.of_dense(average, _float32(weights, slot))
        average.update(rows, update.weights, update.result, optimizer.nr_update[slot.key])
    is_free = slot.host is None and not Tape.reading((slot,))
    if not (is_free and weights.internals.write_rows(slot.handle, rows, update.result)):
        value = weights.read(slot)
        after = slot.float32(value)
        after[rows] = update.result
        weights.store([(slot, value, value, after)])


def make_averages_dense(weights: Weights, optimizer: Any, slots: list[Slot]) -> None:
    """Convert the averages of tables that were sparse in their last step, and now are not."""
    for slot in slots:
        if isinstance(average := optimizer.averages.get(slot.key), RowAverages):
            optimizer.averages[slot.key] = average.dense(_float32(weights, slot))


def _float32(weights: Weights, slot: Slot) -> Array:
    value = weights.read(slot)
    return value if value.dtype == FLOAT32 else slot.float32(value)
