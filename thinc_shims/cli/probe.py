"""Trying one part of the installation, in a process that `thinc-shims info` has started."""

import importlib
import json
from collections.abc import Iterator
from typing import Any

from thinc_shims import devices
from thinc_shims.errors import ShimError
from thinc_shims.framework import FRAMEWORK_NAMES, get_framework
from thinc_shims.registry import backends


def main(name: str) -> None:
    row: dict[str, Any] = {"details": [], "problems": []}
    try:
        if name.startswith("backend "):
            backend = backends.get(name.removeprefix("backend "))
            row["details"].append(f"{backend.__module__}.{backend.__qualname__}")
        else:
            row["version"] = str(_import(name).__version__)
            row["details"].extend(_CHECKS.get(name, _framework)(name))
    except ShimError as error:
        row["problems"].append(str(error))
    except Exception as error:
        row["problems"].append(f"{type(error).__name__}: {error}")
    print(f"\n{json.dumps(row)}")


def _import(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if name in FRAMEWORK_NAMES and (advice := get_framework(name).import_advice):
            raise ShimError(advice.format(missing=error.name)) from error
        raise


def _thinc(_name: str) -> Iterator[str]:
    from thinc_shims.optimizers import fused, threads  # noqa: F401  (This compiles the kernels.)

    yield f"{threads.limit()} CPU threads"


def _framework(name: str) -> Iterator[str]:
    runtime = get_framework(name).runtime
    runtime.backends()  # Importing them shows what else is missing.
    return runtime.describe()


def _cupy(_name: str) -> Iterator[str]:
    runtime = devices.cupy().cuda.runtime
    for index in range(runtime.getDeviceCount()):
        found = runtime.getDeviceProperties(index)
        yield f"GPU {index}: {found['name'].decode()} with {found['totalGlobalMem'] / 1e9:.0f} GB"


_CHECKS: dict[str, Any] = {
    "thinc": _thinc,
    "cupy": _cupy,
    "spacy": lambda _name: (),
    "onnxscript": lambda _name: (),
}
