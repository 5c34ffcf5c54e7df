"""What a shim puts into its container."""

from collections.abc import Callable
from typing import Any

import numpy
from thinc.util import is_xp_array

from .. import values
from ..arrays import on
from ..errors import ShimError
from .backend import Backend
from .tensors import input_spec
from .weights import SAVED, Weights

KIND = "shim"

# Starts the name of a tensor that is no variable, but a value inside the metadata.
ATTACHED = "#"

Contents = tuple[str, dict[str, Any], dict[str, numpy.ndarray], dict[str, str]]


def contents(
    weights: Weights | None,
    config: dict[str, Any],
    inputs: Any,
    serialize: Callable[[Any], bytes] | None,
    with_code: bool,
) -> Contents:
    """The arguments of `container.dumps`."""
    tensors: dict[str, numpy.ndarray] = {}
    aliases: dict[str, str] = {}

    def attach(value: Any) -> dict | None:
        if isinstance(value, bytes):
            tag, array = "blob", numpy.frombuffer(value, numpy.uint8)
        elif is_xp_array(value):
            tag, array = "array", value
        elif weights is not None and weights.backend.is_tensor(value):
            tag, array = "tensor", weights.backend.to_array(value)
        else:
            return None
        name = f"{ATTACHED}{len(tensors)}"
        tensors[name] = on(numpy, array)
        return {values.TAG: tag, "name": name}

    meta = dict.fromkeys(("framework", "class", "config", "architecture", "inputs", "extra"))
    meta.update(config=values.encode(config, "the shim's cfg", attach), frozen=[])
    if weights is None:
        return KIND, meta, tensors, aliases
    backend = weights.backend
    meta.update({"framework": backend.name, "class": type(backend.module).__name__})
    if serialize is not None:
        state = serialize(backend.module)
        if not isinstance(state, bytes):
            raise ShimError(f"serialize_model must return bytes, not {type(state).__name__}.")
        meta["architecture"] = {"kind": "callback", "state": attach(state)}
        return KIND, meta, tensors, aliases

    if (architecture := _architecture(backend, with_code)) is not None:
        meta["architecture"] = {key: attach(item) or item for key, item in architecture.items()}
    if inputs is None and backend.needs_example() and (example := backend.example()) is not None:
        inputs = input_spec(backend, example)
    meta["inputs"] = inputs
    meta["extra"] = values.encode(backend.extra_state(), "the model's extra state", attach)
    meta["frozen"] = [weights.slots[slot] for slot in weights.of_kind("frozen")]
    for path, slot in weights.paths.items():
        if weights.kinds[slot] not in SAVED:
            continue
        if path == weights.slots[slot]:
            tensors[path] = on(numpy, weights.read(slot))
        else:
            aliases[path] = weights.slots[slot]
    return KIND, meta, tensors, aliases


def _architecture(backend: Backend, with_code: bool) -> dict[str, Any] | None:
    if (recipe := backend.recipe()) is not None:
        return {"kind": "recipe", **recipe}
    return backend.architecture() if with_code or not backend.runs_saved_code else None
