"""A signature as JSON. This is a stored format: exported models hold it."""

import dataclasses
import json
from typing import Any

from thinc.types import ArgsKwargs

from thinc_shims import values
from thinc_shims.errors import LoadError, check_version

from . import nesting
from .nesting import Leaf, Opaque, Sequences
from .specs import Dimension, InputKind, OutputKind, Spec

FORMAT, VERSION = "thinc-shims signature", 1

_NODES: dict[str, Any] = {"array": Leaf, "sequences": Sequences, "opaque": Opaque}


def dumps(fields: dict[str, Any]) -> str:
    def specs(found: tuple[Spec, ...]) -> list[dict[str, Any]]:
        return [{key: x for key, x in vars(spec).items() if x is not None} for spec in found]

    data = {
        "format": FORMAT,
        "version": VERSION,
        "training": fields["training"],
        "inputs": specs(fields["input_specs"]),
        "outputs": specs(fields["output_specs"]),
        "input_structure": _encode(fields["input_structure"]),
        "output_structure": _encode(fields["output_structure"]),
        "dimensions": [vars(dimension) for dimension in fields["dimensions"]],
        "tied": fields["tied"],
    }
    return json.dumps(data, allow_nan=False)


def _encode(structure: Any) -> Any:
    def node(item: Any) -> dict[str, Any] | None:
        if isinstance(item, ArgsKwargs):
            return {values.TAG: "arguments", "value": _encode([item.args, item.kwargs])}
        tag = next((tag for tag, kind in _NODES.items() if isinstance(item, kind)), None)
        return None if tag is None else {values.TAG: tag, **dataclasses.asdict(item)}

    return values.encode(structure, "the structure of the inputs and outputs", node)


def _node(data: dict[str, Any]) -> Any:
    fields = {key: value for key, value in data.items() if key != values.TAG}
    if data[values.TAG] == "arguments":
        return ArgsKwargs(*values.decode(fields["value"], _node))
    return _NODES[data[values.TAG]](**fields)


def loads(text: str | bytes) -> dict[str, Any]:
    if not isinstance(text, str | bytes | bytearray):
        raise LoadError(f"A signature is read from JSON text, not from a {type(text).__name__}.")
    try:
        data = json.loads(text.removeprefix("\ufeff") if isinstance(text, str) else text)
    except (ValueError, RecursionError) as error:
        raise LoadError(f"This is not JSON: {error}. Pass the text that to_json gave.") from error
    if not isinstance(data, dict) or data.get("format") != FORMAT:
        raise LoadError("This JSON is not a signature. Pass the text that to_json gave.")
    version = data.get("version")
    if isinstance(version, int):
        check_version("The signature", version, VERSION)
    try:
        _expect(version == VERSION, f"the version is {version!r}")
        return _fields(data)
    except (KeyError, TypeError, ValueError, AttributeError, RecursionError) as error:
        reason = f"{error} is missing or unknown" if isinstance(error, KeyError) else error
        raise LoadError(f"The signature is damaged: {reason}. Make it again.") from error


def _fields(data: dict[str, Any]) -> dict[str, Any]:
    inputs = tuple([_spec(InputKind, each) for each in _typed(data["inputs"], list)])
    outputs = tuple([_spec(OutputKind, each) for each in _typed(data["outputs"], list)])
    names = [spec.name for spec in (*inputs, *outputs)]
    _expect(len(set(names)) == len(names), "two arrays have one name")
    targets = {None, *names[: len(inputs)]}
    _expect(all(spec.target in targets for spec in outputs), "an output's target is no input")
    fields = {
        "input_specs": inputs,
        "output_specs": outputs,
        "dimensions": tuple(
            Dimension(_typed(x["name"], str), _typed(x["example"], int), _all(x["sizes"], int))
            for x in data["dimensions"]
        ),
        "tied": tuple([_all(paths, str) for paths in data["tied"]]),
        "training": _typed(data["training"], bool),
    }
    for side, count in (
        ("input", sum(spec.kind is InputKind.USER_INPUT for spec in inputs)),
        ("output", sum(spec.is_returned for spec in outputs)),
    ):
        structure = fields[f"{side}_structure"] = values.decode(data[f"{side}_structure"], _node)
        fits = sorted(nesting.positions(structure)) == list(range(count))
        _expect(fits, f"the {side} structure doesn't hold each {side} once")
    return fields


def _spec(kinds: type[InputKind] | type[OutputKind], data: dict[str, Any]) -> Spec:
    shape = _all(data["shape"], int | str)
    _expect(all(isinstance(size, str) or size >= 0 for size in shape), "a size is negative")
    return Spec(
        kinds(data["kind"]),
        _typed(data["name"], str),
        _typed(data["path"], str),
        _typed(data["dtype"], str),
        shape,
        _typed(data.get("persistent"), bool | None),
        _typed(data.get("trainable"), bool | None),
        _typed(data.get("target"), str | None),
    )


def _typed(value: Any, kind: Any) -> Any:
    _expect(isinstance(value, kind), f"{value!r:.40} has the wrong type")
    return value


def _all(items: Any, kind: Any) -> tuple[Any, ...]:
    return tuple([_typed(item, kind) for item in _typed(items, list)])


def _expect(holds: bool, fault: str) -> None:
    if not holds:
        raise ValueError(fault)
