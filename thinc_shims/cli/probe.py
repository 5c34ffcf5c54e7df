"""Trying one part of the installation, in a process that `thinc-shims info` has started."""

import importlib
import json
from collections.abc import Iterator
from typing import Any

from .. import devices
from ..errors import ShimError
from ..registry import backends


def main(name: str) -> None:
    row: dict[str, Any] = {"details": [], "problems": []}
    try:
        if name.startswith("backend "):
            backend = backends.get(name.removeprefix("backend "))
            row["details"].append(f"{backend.__module__}.{backend.__qualname__}")
        else:
            if name == "keras":
                _import_keras()
            row["version"] = str(importlib.import_module(name).__version__)
            row["details"].extend(_CHECKS.get(name, _framework)(name))
    except ShimError as error:
        row["problems"].append(str(error))
    except Exception as error:
        row["problems"].append(f"{type(error).__name__}: {error}")
    print(f"\n{json.dumps(row)}")


def _import_keras() -> None:
    try:
        importlib.import_module("keras")
    except ModuleNotFoundError as error:
        raise ShimError(
            f"Keras can't start without {error.name}. Install it, or set KERAS_BACKEND to another "
            "of tensorflow, torch and jax."
        ) from error


def _thinc(_name: str) -> Iterator[str]:
    from ..optimizers import fused, threads  # noqa: F401  (This compiles the kernels.)

    yield f"{threads.limit()} CPU threads"


def _framework(name: str) -> Iterator[str]:
    from ..shims.lookup import require

    module = require(name)
    if name == "keras":
        yield f"on {importlib.import_module(name).backend.backend()}"
    else:
        count = module.gpu_count()
        yield f"{count} GPU{'s' * (count > 1)}" if count else "CPU only"
        if count and not devices.HAS_CUPY:
            yield "which Thinc can't use without CuPy"


def _cupy(_name: str) -> Iterator[str]:
    runtime = devices.cupy().cuda.runtime
    for index in range(runtime.getDeviceCount()):
        found = runtime.getDeviceProperties(index)
        yield f"GPU {index}: {found['name'].decode()} with {found['totalGlobalMem'] / 1e9:.0f} GB"


def _exporters(_name: str) -> Iterator[str]:
    from ..exporting.needs import require_package

    yield f"onnxruntime {require_package('onnxruntime').__version__}"


_CHECKS: dict[str, Any] = {
    "thinc": _thinc,
    "cupy": _cupy,
    "spacy": lambda _name: (),
    "onnx": _exporters,
}
