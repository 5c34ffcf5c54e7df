"""A signature as text, and as HTML with an SVG drawing that loads nothing and runs no script."""

import collections
from collections.abc import Sequence
from html import escape

from thinc_shims.errors import printable

from .specs import Spec

COLUMNS = ("kind", "name", "path", "dtype", "shape", "notes")


Ties = Sequence[Sequence[str]]


def table(inputs: Sequence[Spec], outputs: Sequence[Spec], tied: Ties) -> str:
    sides = {"Inputs": inputs, "Outputs": outputs}
    rows = {title: [cells(tied, spec) for spec in specs] for title, specs in sides.items()}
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


def cells(tied: Ties, spec: Spec) -> tuple[str, ...]:
    notes = ["frozen"] * (spec.trainable is False) + ["not saved"] * (spec.persistent is False)
    if spec.target is None:
        for paths in (paths for paths in tied if spec.path in paths):
            notes.append(f"tied to {', '.join(path for path in paths if path != spec.path)}")
    row = (spec.kind.value, spec.name, spec.path, spec.dtype, shape_of(spec), "; ".join(notes))
    return tuple(map(printable, row))


def shape_of(spec: Spec) -> str:
    return f"({', '.join(map(str, spec.shape))}{',' * (len(spec.shape) == 1)})"


# More arrays of one kind than this are drawn as one box. The table below lists them all.
_MAX_BOXES = 6
_MAX_CHARACTERS = 36
_WIDTH, _HEIGHT, _STEP, _GAP, _MODEL = 280, 40, 48, 70, 100
_COLOURS = {
    "user_input": "#cfe6ff",
    "user_output": "#cfe6ff",
    "parameter": "#d6f0d0",
    "gradient_to_parameter": "#e8dcf7",
    "gradient_to_input": "#e8dcf7",
    "loss": "#ffd9d4",
    "constant": "#e6e6e6",
    "rng_state": "#e6e6e6",
}
_STATE_COLOUR = "#ffedc2"


def diagram(inputs: Sequence[Spec], outputs: Sequence[Spec], tied: Ties, training: bool) -> str:
    sides = [_boxes(inputs), _boxes(outputs)]
    height, width = _STEP * max(1, *map(len, sides)), 2 * (_WIDTH + _GAP) + _MODEL
    middle, parts = height / 2, []
    for is_output, boxes in enumerate(sides):
        x = is_output * (width - _WIDTH)
        for index, (kind, title, detail) in enumerate(boxes):
            y = middle + (index - (len(boxes) - 1) / 2) * _STEP
            ends = (x - _GAP, middle, x, y) if is_output else (_WIDTH, y, _WIDTH + _GAP, middle)
            parts += [_arrow(*ends), _box(x, y, _WIDTH, kind, title, detail)]
    mode = "training" if training else "inference"
    parts.append(_box(_WIDTH + _GAP, middle, _MODEL, "constant", "model", mode))
    rows = [_row("th", COLUMNS)]
    rows += [_row("td", cells(tied, x)) for x in (*inputs, *outputs)]
    return (
        f'<div><svg role="img" aria-label="The inputs and outputs of the model" width="{width}" '
        f'viewBox="-1 0 {width + 2} {height}" style="max-width:100%" font-family="monospace" '
        f'font-size="12">{"".join(parts)}</svg><details><summary>All {len(rows) - 1} arrays'
        f"</summary><table>{''.join(rows)}</table></details></div>"
    )


def _boxes(specs: Sequence[Spec]) -> list[tuple[str, str, str]]:
    by_kind = collections.defaultdict(list)
    for spec in specs:
        by_kind[spec.kind.value].append(spec)
    boxes = []
    for kind, found in by_kind.items():
        words = kind.replace("_", " ")
        if len(found) > _MAX_BOXES:
            boxes.append((kind, f"{words}: {len(found)} arrays", f"{found[0].path}, ..."))
            continue
        for spec in found:
            label = spec.name if spec.is_returned or kind == "user_input" else spec.path
            boxes.append((kind, f"{words}: {label}", f"{spec.dtype} {shape_of(spec)}"))
    return boxes


def _arrow(x1: float, y1: float, x2: float, y2: float) -> str:
    bend = (x1 + x2) / 2
    return (
        f'<path d="M{x1} {y1}C{bend} {y1} {bend} {y2} {x2} {y2}m-6 -4l6 4l-6 4" fill="none" '
        'stroke="#888"/>'
    )


def _box(x: float, y: float, width: int, kind: str, title: str, detail: str) -> str:
    def line(text: str, offset: int, weight: str) -> str:
        text = printable(text)
        short = text if len(text) <= _MAX_CHARACTERS else f"{text[: _MAX_CHARACTERS - 3]}..."
        return (
            f'<text x="{x + 8}" y="{y + offset}" fill="#111" font-weight="{weight}">'
            f"{escape(short)}</text>"
        )

    return (
        f"<g><title>{escape(printable(f'{title} {detail}'))}</title>"
        f'<rect x="{x}" y="{y - _HEIGHT / 2}" width="{width}" height="{_HEIGHT}" rx="6" '
        f'fill="{_COLOURS.get(kind, _STATE_COLOUR)}" stroke="#888"/>'
        f"{line(title, -3, 'bold')}{line(detail, 13, 'normal')}</g>"
    )


def _row(tag: str, row: tuple[str, ...]) -> str:
    found = "".join(f'<{tag} style="text-align:left">{escape(cell)}</{tag}>' for cell in row)
    return f"<tr>{found}</tr>"
