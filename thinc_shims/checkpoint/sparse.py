"""The pending gradient and the averages of a sparse table, each in the form that it has."""

from collections.abc import Sequence

from thinc_shims.optimizers.sparse import RowAverages
from thinc_shims.row_gradient import RowGradient

from .plan import refusal
from .records import Reader, Record, Writer

ROW_AVERAGES = "row averages"


def save_gradient(writer: Writer, name: str, gradient: RowGradient) -> Record:
    writer.version = max(writer.version, 2)
    return {
        "rows": writer.tensor(f"{name}#rows", gradient.rows),
        "values": writer.tensor(f"{name}#values", gradient.values),
    }


def read_gradient(reader: Reader, record: Record, shape: Sequence[int]) -> RowGradient:
    rows, values = reader.read(record["rows"]), reader.read(record["values"])
    # A framework may write wherever the rows point.
    fits = rows.dtype.kind in "iu" and rows.ndim == 1 and values.shape == (len(rows), *shape[1:])
    if not fits or ((rows < 0) | (rows >= shape[0])).any():
        raise refusal(record["rows"], f"these are no rows of a table of shape {tuple(shape)}")
    return RowGradient(rows, values, tuple(shape))


def save_averages(writer: Writer, name: str, averages: RowAverages) -> Record:
    writer.version = max(writer.version, 2)
    return {
        "$": ROW_AVERAGES,
        "gaps": writer.tensor(f"{name}#gaps", averages.gaps),
        "stamps": writer.tensor(f"{name}#stamps", averages.stamps),
        "clock": float(averages.clock),
    }


def read_averages(reader: Reader, record: Record) -> RowAverages:
    gaps, stamps = reader.read(record["gaps"]), reader.read(record["stamps"])
    if stamps.shape != gaps.shape[:1]:
        raise refusal(record["stamps"], f"they don't fit averages of shape {gaps.shape}")
    return RowAverages(gaps, stamps, float(record["clock"]))
