"""A signature as text."""

from typing import TYPE_CHECKING

from .specs import Spec

if TYPE_CHECKING:
    from .description import Signature

COLUMNS = ("kind", "name", "path", "dtype", "shape", "notes")


def table(signature: "Signature") -> str:
    sides = {"Inputs": signature.input_specs, "Outputs": signature.output_specs}
    rows = {title: [cells(signature, spec) for spec in specs] for title, specs in sides.items()}
    widths = [
        max(map(len, x)) for x in zip(COLUMNS, *rows["Inputs"], *rows["Outputs"], strict=True)
    ]
    lines = []
    for title, found in rows.items():
        lines.append(title)
        for row in (COLUMNS, *found):
            padded = [cell.ljust(width) for cell, width in zip(row, widths, strict=True)]
            lines.append(f"  {'  '.join(padded)}".rstrip())
    return "\n".join(lines)


def cells(signature: "Signature", spec: Spec) -> tuple[str, ...]:
    notes = ["frozen"] * (spec.trainable is False) + ["not saved"] * (spec.persistent is False)
    if spec.target is None:
        for paths in (paths for paths in signature.tied if spec.path in paths):
            notes.append(f"tied to {', '.join(path for path in paths if path != spec.path)}")
    row = (spec.kind.value, spec.name, spec.path, spec.dtype, shape_of(spec), "; ".join(notes))
    return tuple(map(printable, row))


def shape_of(spec: Spec) -> str:
    return f"({', '.join(map(str, spec.shape))}{',' * (len(spec.shape) == 1)})"


def printable(text: str) -> str:
    """Paths hold users' names, whose line breaks and escape codes must not act on a terminal."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)
