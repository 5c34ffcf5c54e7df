"""Reading a CSV of texts and labels."""

import argparse
import csv
import sys
from pathlib import Path

Rows = list[tuple[str, str]]


def add_csv_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--text-column", default="text")
    parser.add_argument("--label-column", default="category")
    parser.add_argument("--delimiter", default=",")
    parser.add_argument("--encoding", default="utf-8-sig")


def read_rows(path: Path, args: argparse.Namespace) -> Rows:
    """The text and the label in each row that isn't blank."""
    rows = []
    try:
        with path.open(encoding=args.encoding, newline="") as file:
            reader = csv.reader(file, delimiter=args.delimiter, skipinitialspace=True, strict=True)
            filled = (cells for row in reader if any(cells := [cell.strip() for cell in row]))
            header = [name.lower() for name in next(filled, [])]
            wanted = [args.text_column.lower(), args.label_column.lower()]
            if any(header.count(name) != 1 for name in wanted):
                sys.exit(
                    f"{path}: the first row must name the columns {wanted} once each, but has "
                    f"{header}. See --text-column, --label-column and --delimiter."
                )
            for cells in filled:
                text, label = (
                    cells[header.index(x)] if len(cells) == len(header) else "" for x in wanted
                )
                if [text.lower(), label.lower()] == wanted:  # The header again, in joined files.
                    continue
                if not text or not label:
                    sys.exit(
                        f"{path}, line {reader.line_num}: expected {len(header)} cells with a text "
                        f"and a label, but found {cells}."
                    )
                rows.append((text, label))
    except UnicodeError as error:
        sys.exit(f"{path} is not in {args.encoding}: {error}. See --encoding.")
    except (OSError, LookupError, TypeError, csv.Error) as error:
        sys.exit(f"Can't read {path}: {error}")
    return rows or sys.exit(f"{path} has no rows under its header.")
