"""Convert a CSV of texts and labels to a corpus for spaCy's text classifier."""

import argparse
import sys
from pathlib import Path

import spacy
from labelled_csv import add_csv_options, read_rows
from spacy.tokens import DocBin


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("csv", type=Path)
    parser.add_argument("output", type=Path, help="the .spacy file to write")
    parser.add_argument("--lang", default="en")
    add_csv_options(parser)
    args = parser.parse_args(argv)
    rows = read_rows(args.csv, args)
    labels = sorted({label for _, label in rows})
    docs = DocBin()
    for doc, label in spacy.blank(args.lang).pipe(rows, as_tuples=True):
        doc.cats = {each: float(each == label) for each in labels}
        docs.add(doc)
    try:
        docs.to_disk(args.output)
    except OSError as error:
        sys.exit(f"Can't write {args.output}: {error}")
    print(f"Wrote {len(rows):,} texts in {len(labels)} classes to {args.output}")


if __name__ == "__main__":
    main()
