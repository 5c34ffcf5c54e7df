"""Show the versions, devices and backends that are found, and what is wrong with any."""

import argparse
import json
import platform
import subprocess
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from importlib import metadata
from importlib.util import find_spec
from typing import Any

from packaging.requirements import Requirement

from thinc_shims import __version__
from thinc_shims.framework import FRAMEWORK_NAMES, Framework, all_frameworks

Row = dict[str, Any]


def _extra_of(framework: Framework) -> str:
    """Name the framework's own extra, and not that of another on which it runs."""
    return framework.name if framework.extra in ("", *FRAMEWORK_NAMES) else framework.extra


# This maps each extra to the package that shows that it is installed.
_PARTS = {
    "thinc": "thinc",
    **{_extra_of(each): each.name for each in all_frameworks()},
    "cuda13x": "cupy",
    "spacy": "spacy",
    "export": "onnxscript",
}
_TIMEOUT = 180

# The probe gets our own path, since `python -m` would add the working folder.
_PROBE = (
    "import sys; sys.path[:] = sys.argv[2:]; "
    "from thinc_shims.cli.probe import main; main(sys.argv[1])"
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "The exit status is 1 if something is installed and doesn't work."
    parser.add_argument("--json", action="store_true", help="print the same as JSON")


def run(args: argparse.Namespace) -> int:
    plugins = sorted(metadata.entry_points(group="thinc_shims_backends").names)
    # Each runs in its own process, because a broken framework may crash or hang on import.
    with ThreadPoolExecutor(2) as pool:
        rows = [*pool.map(_part, _PARTS), *pool.map(_plugin, plugins)]
    report = {
        "thinc-shims": __version__,
        "python": platform.python_version(),
        "platform": platform.platform(),
        "parts": rows,
    }
    print(json.dumps(report, indent=2) if args.json else "\n".join(_lines(report)))
    return int(any(row["problems"] for row in rows))


def _part(extra: str) -> Row:
    name = _PARTS[extra]
    if find_spec(name) is None:
        advice = f'pip install "thinc-shims[{extra}]"'
        return {"name": name, "installed": False, "details": [advice], "problems": []}
    row = _probe(name)
    row["problems"] += _unmet(extra)
    return row


def _plugin(name: str) -> Row:
    return _probe(f"backend {name}")


def _probe(name: str) -> Row:
    row = {"name": name, "installed": True, "details": [], "problems": []}
    command = [sys.executable, "-c", _PROBE, name, *sys.path]
    try:
        done = subprocess.run(
            command, capture_output=True, text=True, errors="replace", timeout=_TIMEOUT, check=False
        )
    except subprocess.TimeoutExpired:
        return row | {"problems": [f"It didn't answer in {_TIMEOUT} seconds."]}
    if done.returncode == 0:
        return row | json.loads(done.stdout.splitlines()[-1])
    last = (done.stderr.strip().splitlines() or [""])[-1]
    return row | {"problems": [f"It ended the process with status {done.returncode}. {last}"]}


def _unmet(extra: str) -> Iterator[str]:
    """Yield a problem for each installed package whose version doesn't suit the extra.

    A package that is absent may be there under another name, as tensorflow-cpu is.
    """
    for wanted in map(Requirement, metadata.requires("thinc-shims") or ()):
        if wanted.marker.evaluate({"extra": extra}) if wanted.marker else extra == "thinc":
            for found in metadata.distributions(name=wanted.name):
                if not wanted.specifier.contains(found.version, prereleases=True):
                    yield f"{wanted.name} is {found.version}, and {wanted.specifier} is needed."
                break


def _lines(report: dict[str, Any]) -> Iterator[str]:
    yield f"thinc-shims {report['thinc-shims']}, Python {report['python']}, {report['platform']}"
    width = max(len(row["name"]) for row in report["parts"])
    for row in report["parts"]:
        state = row.get("version", "") if row["installed"] else "not installed"
        yield f"  {row['name']:{width}}  {state:14} {', '.join(row['details'])}".rstrip()
        yield from (f"  {'':{width}}  PROBLEM: {problem}" for problem in row["problems"])
