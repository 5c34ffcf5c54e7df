"""Importing the parts of the exporter that need further packages."""

import importlib
from types import ModuleType

from ..errors import MissingFrameworkError
from ..shims.lookup import missing_framework


def require(module: str) -> ModuleType:
    return require_package(f"{__package__}.{module}")


def require_package(name: str) -> ModuleType:
    """For an exporter that only one format needs."""
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if "onnx" not in (package := (error.name or "").partition(".")[0]):
            raise missing_framework(error) from error
        raise MissingFrameworkError(
            f'Exporting needs {package}. Run: pip install "thinc-shims[export]"'
        ) from error
