"""The table of built-in frameworks, and the descriptor through which the core reaches each.

Reading the table imports no framework. Each part of a descriptor is a file in the framework's
folder, which is imported when that part is first used.
"""

import dataclasses
import functools
import importlib
import importlib.util
import sys
from collections.abc import Callable, Mapping
from types import ModuleType
from typing import Any

from .errors import MissingFrameworkError, ShimError

# The folders in `frameworks/`. Each has a FRAMEWORK in its `__init__.py`.
FRAMEWORK_NAMES = (
    "torch",
    "tensorflow",
    "keras",
    "jax",
    "paddle",
    "onnx",
)

_FOLDER = f"{__package__}.frameworks"

_RUNNERS = ("onnx", "onnxruntime")
_EXPORTERS = ("jax2onnx", "onnx_ir", "onnxscript", "tf2onnx")
_TOKENIZERS = {"tokenizers": "tokenizers<1", "curated_tokenizers": "curated-tokenizers"}

ClassName = tuple[str, str]  # A top-level package, and the name of a class inside it.


@dataclasses.dataclass(frozen=True, eq=False)
class Framework:
    """The descriptor of what belongs to a framework in this process, and not to any one model.

    A part is None where its file is absent. The feature that uses a part declares its type.
    """

    name: str
    """The name of its folder and of its package, which saved models also hold."""

    packages: tuple[str, ...] = ()
    """The packages that define the base classes of its models."""

    extra: str = ""
    """The extra that installs it, if that has another name."""

    file_suffixes: tuple[str, ...] = ()
    """The endings of the files that `wrap` takes by their path."""

    ways_in: Mapping[ClassName, str] = dataclasses.field(default_factory=dict)
    """What to wrap in place of each of its objects that users may take for a model."""

    layer_name: str = ""
    """The name that Thinc gives its own wrapper for it, if that is another."""

    import_advice: str = ""
    """What to do if it is installed, but can't be imported without the package `{missing}`."""

    when_imported: Callable[[], None] = lambda: None
    """What to do if it has been imported when this package is."""

    environment: Mapping[str, str] = dataclasses.field(default_factory=dict)
    """Environment variables that keep it from taking most of a GPU's memory."""

    tensor_types: tuple[ClassName, ...] = ()
    """The base classes of the tensors that a PyLayer takes."""

    variable_types: tuple[ClassName, ...] = ()
    """The base classes of the objects that hold such a tensor, which a PyLayer unwraps."""

    constant_marks: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    """Attributes of a function that make its compiler call the function, and not trace it."""

    unconverted_marks: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    """Attributes of a function that keep its compiler from rewriting the function's source."""

    control_flow_errors: tuple[ClassName, ...] = ()
    """The exceptions that it raises to steer a program, and catches by their type."""

    bad_input_texts: tuple[str, ...] = ()
    """How it says, in one of those exceptions, that an operator has refused its input."""

    out_of_memory_texts: tuple[str, ...] = ()
    """How it says that memory has run out, in errors whose type doesn't tell."""

    def module(self, file: str) -> ModuleType:
        """Import a file of the framework's folder."""
        return require(f"{_FOLDER}.{self.name}.{file}")

    def _part(self, file: str, name: str) -> Any:
        if importlib.util.find_spec(f"{_FOLDER}.{self.name}.{file}") is None:
            return None
        return getattr(self.module(file), name, None)

    @functools.cached_property
    def runtime(self) -> Any:
        """Its backends, devices, threads and forking, as a `backend.runtime.Runtime`."""
        return self._part("runtime", "RUNTIME")

    @functools.cached_property
    def rng(self) -> Any:
        """Its global random state, as a `backend.runtime.GlobalRng`."""
        return self._part("rng", "RNG")

    @functools.cached_property
    def shim_class(self) -> Any:
        """The subclass of `FrameworkShim` that `wrap` uses for it."""
        return self._part("api", "SHIM")

    @functools.cached_property
    def recipe_codec(self) -> Any:
        """Its models' special arguments, as a `registry.recipes.RecipeCodec`."""
        return self._part("recipes", "CODEC")

    @functools.cached_property
    def legacy_reader(self) -> Any:
        """The formats of Thinc's own shim for it, as a `shims.serialization.LegacyReader`."""
        return self._part("legacy", "READER")

    @functools.cached_property
    def thinc_shim(self) -> Any:
        """The way into Thinc's own shim for it, as a `shims.views.ThincShimSupport`."""
        return self._part("thinc_shim", "SUPPORT")

    @functools.cached_property
    def host(self) -> Any:
        """The subclass of `hosting.host.Host` that runs a Thinc model inside it."""
        return self._part("host", "HOST")

    @functools.cached_property
    def pylayer(self) -> Any:
        """Its custom gradients, as a `pylayer.node.PyLayerSupport`."""
        return self._part("pylayer", "PYLAYER")

    @functools.cached_property
    def exporter(self) -> Any:
        """Its way to ONNX and to a SavedModel, as an `exporting.exporter.Exporter`."""
        return self._part("export", "EXPORTER")

    @functools.cached_property
    def savers(self) -> Any:
        """Its tensors, models and optimizers, as a `checkpoint.tensors.FrameworkSavers`."""
        return self._part("savers", "SAVERS")

    @functools.cached_property
    def tracer(self) -> Any:
        """Its hooks for signatures, as a `signatures.tracer.Tracer`."""
        return self._part("tracer", "TRACER")


@functools.cache
def get_framework(name: str) -> Framework:
    return importlib.import_module(f"{_FOLDER}.{name}").FRAMEWORK


def all_frameworks() -> list[Framework]:
    return [get_framework(name) for name in FRAMEWORK_NAMES]


def imported_frameworks() -> list[Framework]:
    return [get_framework(name) for name in FRAMEWORK_NAMES if sys.modules.get(name)]


def frameworks_of_class(cls: type) -> list[Framework]:
    """List the frameworks that define a base class of `cls`, the nearest first.

    A Keras layer has two: Keras, and the framework that it runs on.
    """
    found = [
        framework
        for base in cls.__mro__
        for framework in all_frameworks()
        if any(f"{base.__module__}.".startswith(f"{each}.") for each in framework.packages)
    ]
    return list(dict.fromkeys(found))


def class_names(cls: type) -> list[ClassName]:
    """Name a class and its bases, the nearest first."""
    return [(base.__module__.partition(".")[0], base.__name__) for base in cls.__mro__]


def passes_through(error: BaseException) -> bool:
    """Tell whether an error must keep its type, because programs catch it and go on.

    That holds for running out of memory, and for a framework's control flow. Neither is a fault
    of the input or of the model.
    """
    bases = set(class_names(type(error)))
    return is_out_of_memory(error) or any(
        bases.intersection(each.control_flow_errors)
        and not any(text in str(error) for text in each.bad_input_texts)
        for each in imported_frameworks()
    )


def is_out_of_memory(error: BaseException) -> bool:
    """Tell whether an error is Python's or a framework's way to say that memory ran out."""
    if any(x.__name__.endswith(("MemoryError", "ExhaustedError")) for x in type(error).__mro__):
        return True
    return not isinstance(error, ShimError) and any(
        text in str(error) for each in imported_frameworks() for text in each.out_of_memory_texts
    )


def require(name: str) -> ModuleType:
    """Import a module that needs optional packages, or raise an error that names their extra."""
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        raise missing_package(error) from error


def missing_package(error: ModuleNotFoundError) -> MissingFrameworkError:
    """Turn a failed import into an error that says what to install."""
    package = (error.name or "").partition(".")[0]
    if package in _RUNNERS:
        return MissingFrameworkError(
            f'ONNX models need {package}. Run: pip install "thinc-shims[serve]" to run them, or '
            'pip install "thinc-shims[export]" to write them too'
        )
    if package in _EXPORTERS:
        return MissingFrameworkError(
            f'Exporting needs {package}. Run: pip install "thinc-shims[export]"'
        )
    if package in _TOKENIZERS:
        return MissingFrameworkError(
            f'A pretrained encoder needs {package}. Run: pip install "{_TOKENIZERS[package]}"'
        )
    if package in ("transformers", "peft"):
        return MissingFrameworkError(
            f'A pretrained encoder needs {package}. Run: pip install "thinc-shims[transformers]"'
        )
    for framework in all_frameworks():
        if package in (framework.name, *framework.packages):
            return MissingFrameworkError(
                f"This needs {package}, which is not installed. "
                f'Run: pip install "thinc-shims[{framework.extra or framework.name}]"'
            )
    return MissingFrameworkError(f"{error}. Install the package that provides it.")
