"""Show the contents and checksum state of a saved shim, Thinc model or checkpoint."""

import argparse
import json
import os
from collections.abc import Iterator

from thinc_shims.errors import ShimError, printable
from thinc_shims.storage.report import Report, describe_file, is_intact

from .arguments import path

_TITLES = {
    "thinc-model": "Thinc model",
    "thinc-shims": "thinc-shims container",
    "thinc-pytorch": "older format, from Thinc's PyTorchShim",
    "thinc-torchscript": "older format, from Thinc's TorchScriptShim",
    "keras-h5": "older format, Keras h5 as from Thinc's TensorFlowShim",
    "thinc-keras-weights": "older format, name and weights from Thinc's TensorFlowShim",
    "unknown": "unknown format",
}
_FIELDS = ("checksum", "error", "version", "kind", "framework", "class")
_INDENT = "  "


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", type=path, metavar="FILE", help="from to_disk or a Checkpoint")
    parser.add_argument("--json", action="store_true", help="print the same as JSON")


def run(args: argparse.Namespace) -> int:
    if os.path.isdir(args.file):
        raise ShimError(
            f"{str(args.file)!r} is a folder. Name one file: a checkpoint, or in a spaCy pipeline "
            "a component's `model`."
        )
    report = describe_file(args.file)
    if args.json:
        print(json.dumps(report, indent=2))
    else:
        for line in _describe(f"{args.file}: ", report):
            print(printable(line))
    return 0 if is_intact(report) else 1


def _describe(prefix: str, report: Report) -> Iterator[str]:
    size = "" if report["bytes"] is None else f", {_size(report['bytes'])}"
    yield f"{prefix}{_TITLES[report['format']]}{size}"
    for line in _model(report) if "layers" in report else _shim(report):
        yield _INDENT + line


def _model(report: Report) -> Iterator[str]:
    for index, layer in enumerate(report["layers"]):
        dims = ", ".join(f"{dim}={'?' if n is None else n}" for dim, n in layer["dims"].items())
        yield f"layer {index}: {layer['name']}" + (f" ({dims})" if dims else "")
        yield from _table(layer["tensors"])
        for shim in layer["shims"]:
            yield from (_INDENT + line for line in _describe("shim: ", shim))


def _shim(report: Report) -> Iterator[str]:
    for field in _FIELDS:
        if report.get(field) is not None:
            yield f"{field}: {report[field]}"
    match report.get("architecture"):
        case {"kind": "recipe", "name": name, **rest}:
            arguments = (f"{key}={json.dumps(value)}" for key, value in rest.items() if value)
            yield " ".join([f"recipe: {name}", *arguments])
        case {"kind": kind}:
            yield f"architecture: {kind}"
    for found in report.get("objects", []):
        details = [f"{k}={_short(item)}" for k, item in found.items() if k not in ("path", "type")]
        yield " ".join([f"{found['path']}: {found['type']}", *details])
    for link, first in report.get("links", {}).items():
        yield f"shared: {link} = {first}"
    if frozen := report.get("frozen"):
        yield f"frozen: {json.dumps(frozen)}"
    if (tensors := report.get("tensors")) is not None:
        yield f"tensors: {len(tensors):,}, {_size(sum(tensor['bytes'] for tensor in tensors))}"
        yield from _table(tensors)
    if absent := report.get("left_out"):
        size = _size(sum(tensor["bytes"] for tensor in absent))
        yield f"frozen weights left out: {len(absent):,}, {size}"
        yield from _table(absent)
    for alias, target in report.get("aliases", {}).items():
        yield f"tied: {alias} = {target}"


def _table(tensors: list[Report]) -> Iterator[str]:
    rows = [
        (printable(t["name"]), t["dtype"], str(tuple(t["shape"])), _size(t["bytes"]))
        for t in tensors
    ]
    # One very long name must not pad every other row.
    widths = [min(max(map(len, column)), 80) for column in zip(*rows, strict=True)]
    for row in rows:
        yield _INDENT + "  ".join(map(str.ljust, row, widths)).rstrip()


def _short(value: object) -> str:
    text = json.dumps(value, ensure_ascii=False)
    return text if len(text) <= 200 else f"{text[:197]}..."


def _size(nbytes: int) -> str:
    for unit, scale in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if nbytes >= scale:
            return f"{nbytes / scale:.1f} {unit}"
    return f"{nbytes} B"
