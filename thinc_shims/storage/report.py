"""What a saved shim, Thinc model or checkpoint holds, as plain data. It loads no framework."""

import io
import math
import os
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy

from thinc_shims.errors import LoadError

from . import container, hdf5, header, legacy
from .container import Container
from .manifest import DTYPES, TensorInfo

Report = dict[str, Any]


def describe_file(path: str | os.PathLike[str]) -> Report:
    """Describe a file. A damaged shim gets an `error`; a file of no known format raises."""
    with open(path, "rb") as stream:
        if container.is_container(stream.read(len(header.MAGIC))):
            size = os.fstat(stream.fileno()).st_size
            return _describe_container(lambda: container.load(path, None), size)
        stream.seek(0)
        data = stream.read()
    if not data.startswith(legacy.HDF5_SIGNATURE):
        message = legacy.unpack(data)
        if isinstance(message, dict) and "nodes" in message:
            return {"format": "thinc-model", "bytes": len(data), "layers": _layers(message)}
        if isinstance(message, list):
            return _describe_legacy(message)
    return _describe_legacy(data)


def is_intact(report: Report) -> bool:
    shims = (shim for layer in report.get("layers", []) for shim in layer["shims"])
    return not any("error" in part for part in (report, *shims))


def _layers(message: dict) -> list[Report]:
    match message:
        case {"nodes": [*nodes], "params": [*params], "shims": [*shims]}:
            if len(nodes) == len(params) == len(shims):
                return [_layer(*parts) for parts in zip(nodes, params, shims, strict=True)]
    raise _malformed("its lists of layers, parameters and shims don't line up")


def _layer(node: object, params: object, shims: object) -> Report:
    match node, params, shims:
        case {"name": str(name), "dims": dict(dims)}, dict(arrays), list(payloads):
            if all(isinstance(n, int | numpy.integer | None) for n in dims.values()) and all(
                isinstance(array, numpy.ndarray | numpy.generic | None) for array in arrays.values()
            ):
                return {
                    "name": name,
                    "dims": {str(dim): n if n is None else int(n) for dim, n in dims.items()},
                    "tensors": [_tensor(str(key), a) for key, a in arrays.items() if a is not None],
                    "shims": [_describe_shim(payload) for payload in payloads],
                }
    raise _malformed("a layer lacks a valid name, dimensions, parameters or shims")


def _malformed(problem: str) -> LoadError:
    return LoadError(f"The Thinc model is malformed: {problem}. Get an intact copy.")


def _describe_shim(payload: object) -> Report:
    if isinstance(payload, bytes) and container.is_container(payload):
        return _describe_container(
            lambda: nullcontext(container.loads(payload, None)), len(payload)
        )
    try:
        return _describe_legacy(payload)
    except LoadError as error:
        size = len(payload) if isinstance(payload, bytes) else None
        return {"format": "unknown", "bytes": size, "checksum": "none", "error": str(error)}


def _describe_container(
    opener: Callable[[], AbstractContextManager[Container]], size: int
) -> Report:
    report = {"format": "thinc-shims", "bytes": size}
    try:
        with opener() as saved:
            return {
                **report,
                "checksum": "ok",
                "version": saved.version,
                "kind": saved.kind,
                "framework": saved.meta.get("framework"),
                "class": saved.meta.get("class"),
                "architecture": saved.meta.get("architecture"),
                "inputs": saved.meta.get("inputs"),
                "frozen": saved.meta.get("frozen"),
                "tensors": [_tensor(name, info) for name, info in saved.tensors.items()],
                "aliases": saved.aliases,
                **(_checkpoint(saved.meta) if saved.kind == "checkpoint" else {}),
            }
    except LoadError as error:
        # Nothing else is looked at until the checksum has passed.
        state = "damaged" if isinstance(error, header.ChecksumError) else "ok"
        return {**report, "checksum": state, "error": str(error)}


def _checkpoint(meta: Report) -> Report:
    match meta:
        case {"version": 1 | 2, "objects": dict(records), "links": dict(links)}:
            objects = [_object(path, record) for path, record in records.items()]
            if (left_out := _left_out(meta.get("left_out", {}))) is not None:
                return {"objects": objects, "links": links, "left_out": left_out}
    return {"error": "The checkpoint is malformed, or is of a newer version: upgrade thinc-shims."}


def _left_out(entries: object) -> list[Report] | None:
    """Describe the weights of which a checkpoint has only digests. Return None if malformed."""
    if not isinstance(entries, dict):
        return None
    found = []
    for name, entry in entries.items():
        match entry:
            case {"dtype": str(dtype), "shape": [*shape], "digest": str(digest)} if (
                dtype in DTYPES
                and all(type(size) is int and size >= 0 for size in shape)
                and math.prod(shape) < 2**63
            ):
                info = TensorInfo(tuple(shape), DTYPES[dtype])
                found.append({**_tensor(name, info), "digest": digest})
            case _:
                return None
    return found


def _object(path: str, record: object) -> Report:
    match record:
        case {"type": "shim", "meta": {"framework": framework, "class": name}}:
            return {"path": path, "type": "shim", "framework": framework, "class": name}
        case {"type": str(kind), **rest}:
            shown = ("name", "class", "rule", "saver", "steps", "last", "value")
            return {"path": path, "type": kind, **{key: rest[key] for key in shown if key in rest}}
    return {"path": path, "type": "unknown"}


def _describe_legacy(payload: object) -> Report:
    details: Report = {}
    match old := legacy.read_legacy(payload):
        case legacy.TorchState(state=state):
            name, size = "thinc-pytorch", len(state)
        case legacy.TorchScript(program=program):
            name, size = "thinc-torchscript", len(program)
        case legacy.KerasH5(data=data):
            name, size = "keras-h5", len(data)
            details = {"tensors": _h5_tensors(data)}
        case legacy.KerasWeights(name=recipe, weights=weights):
            name, size = "thinc-keras-weights", sum(w.nbytes for w in weights)
            details = {
                "architecture": {"kind": "recipe", "name": recipe},
                "tensors": [_tensor(str(i), weight) for i, weight in enumerate(weights)],
            }
    return {
        "format": name,
        "bytes": size,
        "checksum": "none",
        "framework": old.framework,
        **details,
    }


def _h5_tensors(data: bytes) -> list[Report]:
    return [
        _tensor(path[1:], TensorInfo(stored.shape, stored.type.dtype))
        for path, stored in sorted(hdf5.list_datasets(io.BytesIO(data), allow_text=True).items())
        if stored.shape is not None
    ]


def _tensor(name: str, array: numpy.ndarray | TensorInfo) -> Report:
    shape, dtype = list(array.shape), array.dtype.name
    return {"name": name, "dtype": dtype, "shape": shape, "bytes": array.nbytes}
