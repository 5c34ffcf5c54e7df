"""Recognizing what Thinc's own shims wrote, without a framework and without unpickling."""

import gc
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy
import srsly

from thinc_shims.errors import LoadError

HDF5_SIGNATURE = b"\x89HDF\r\n\x1a\n"


@dataclass(frozen=True)
class TorchState:
    """The data of `PyTorchShim`: the output of `torch.save`, or of the user's `serialize_model`."""

    framework: ClassVar[str] = "torch"
    config: dict
    state: bytes


@dataclass(frozen=True)
class TorchScript:
    """The data of `TorchScriptShim`: the output of `torch.jit.save`."""

    framework: ClassVar[str] = "torch"
    config: dict
    program: bytes


@dataclass(frozen=True)
class KerasH5:
    """A Keras 2 `.h5` file from `TensorFlowShim`, still to be opened with `open_checked`."""

    framework: ClassVar[str] = "keras"
    data: bytes


@dataclass(frozen=True)
class KerasWeights:
    """A `keras_subclass` name and the result of `get_weights()`, from `TensorFlowShim`."""

    framework: ClassVar[str] = "keras"
    name: str
    weights: list[numpy.ndarray]


def read_legacy(data: object) -> TorchState | TorchScript | KerasH5 | KerasWeights:
    """Say which of Thinc's shims wrote `data`, and take it apart."""
    match data:
        case bytes() | bytearray() | memoryview():
            return _read_bytes(bytes(data))
        case [str(name), [*weights]] if all(map(_is_weight, weights)):
            return KerasWeights(name, [numpy.asarray(weight) for weight in weights])
    raise _unknown(f"a {type(data).__name__} that is neither bytes nor a name with its weights")


def unpack(data: bytes) -> Any:
    """Decode Thinc's msgpack, or raise `LoadError`.

    srsly builds arrays with `numpy.frombuffer`, which refuses object types, and never unpickles.
    """
    collecting = gc.isenabled()
    try:
        return srsly.msgpack_loads(data)
    except (ValueError, TypeError, LookupError, OverflowError, SyntaxError) as error:
        raise _unknown(f"{len(data):,} bytes that start with {data[:16]!r}") from error
    finally:
        if collecting:
            gc.enable()  # srsly 2 leaves it off when it fails.


def _read_bytes(data: bytes) -> TorchState | TorchScript | KerasH5:
    # Only offset 0 counts: HDF5 itself would also accept a container whose magic is damaged.
    if data.startswith(HDF5_SIGNATURE):
        return KerasH5(data)
    match unpack(data):
        case {"config": dict(config), "state": bytes(state)}:
            return TorchState(config, state)
        case {"config": dict(config), "model": bytes(program)}:
            return TorchScript(config, program)
        case {"nodes": _, "shims": _}:
            raise LoadError(
                "The data is a whole Thinc model, not one shim. "
                "Load it with the model's from_bytes or from_disk."
            )
    raise _unknown("msgpack data that none of Thinc's shims writes")


def _is_weight(value: object) -> bool:
    return isinstance(value, numpy.ndarray | numpy.generic) and value.dtype.kind in "biufc"


def _unknown(found: str) -> LoadError:
    return LoadError(
        f"The data is not in a format of thinc-shims or Thinc, or is damaged: found {found}. "
        "Check that this is the right file, and an intact copy."
    )
