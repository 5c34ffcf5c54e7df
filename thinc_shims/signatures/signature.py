"""The signature itself: specs in order, and views of them."""

import dataclasses
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy

from thinc_shims.arrays import Array, check_integers
from thinc_shims.errors import ShimError
from thinc_shims.strings import (
    STRING,
    checked_strings,
    decoded,
    dtype_named,
    holds_strings,
    with_string_batches,
)

from . import nesting, stored
from .display import diagram, shape_of, table
from .specs import BackwardSignature, Dimension, InputKind, OutputKind, Spec


@dataclasses.dataclass(frozen=True, repr=False)
class Signature:
    """What a model takes, holds and gives, as specs in order."""

    input_specs: tuple[Spec, ...]
    output_specs: tuple[Spec, ...]
    input_structure: Any
    output_structure: Any
    dimensions: tuple[Dimension, ...] = ()
    tied: tuple[tuple[str, ...], ...] = ()
    """The paths of each weight that lies at several. The first is in `parameters`."""

    training: bool = False

    def __post_init__(self) -> None:
        seen = set()
        for spec in (*self.input_specs, *self.output_specs):
            if spec.name in seen:
                raise ShimError(f"Two arrays would be named {spec.name!r}. Choose another name.")
            seen.add(spec.name)

    def _specs(self, *kinds: InputKind | OutputKind) -> tuple[Spec, ...]:
        return tuple([x for x in (*self.input_specs, *self.output_specs) if x.kind in kinds])

    def _paths(self, kind: InputKind | OutputKind) -> dict[str, str]:
        return {spec.name: spec.path for spec in self._specs(kind)}

    def _targets(self, kind: OutputKind) -> dict[str, str]:
        return {spec.name: spec.target or "" for spec in self._specs(kind)}

    def __getitem__(self, name: str) -> Spec:
        return {spec.name: spec for spec in (*self.input_specs, *self.output_specs)}[name]

    # Views

    @property
    def user_input_specs(self) -> tuple[Spec, ...]:
        return self._specs(InputKind.USER_INPUT)

    @property
    def user_output_specs(self) -> tuple[Spec, ...]:
        """The specs of what the model returns, which includes a loss that is one of its outputs."""
        return tuple([spec for spec in self.output_specs if spec.is_returned])

    @property
    def user_inputs(self) -> tuple[str, ...]:
        return tuple([spec.name for spec in self.user_input_specs])

    @property
    def user_outputs(self) -> tuple[str, ...]:
        return tuple([spec.name for spec in self.user_output_specs])

    @property
    def parameters(self) -> tuple[str, ...]:
        return tuple(self.inputs_to_parameters.values())

    @property
    def buffers(self) -> tuple[str, ...]:
        return tuple(self.inputs_to_buffers.values())

    @property
    def non_persistent_buffers(self) -> tuple[str, ...]:
        return tuple([spec.path for spec in self._specs(InputKind.BUFFER) if not spec.persistent])

    @property
    def constants(self) -> tuple[str, ...]:
        return tuple(self._paths(InputKind.CONSTANT).values())

    @property
    def rng_states(self) -> tuple[str, ...]:
        return tuple(self._paths(InputKind.RNG_STATE).values())

    @property
    def inputs_to_parameters(self) -> dict[str, str]:
        return self._paths(InputKind.PARAMETER)

    @property
    def inputs_to_buffers(self) -> dict[str, str]:
        return self._paths(InputKind.BUFFER)

    @property
    def buffers_to_mutate(self) -> dict[str, str]:
        return self._paths(OutputKind.BUFFER_MUTATION)

    @property
    def parameters_to_mutate(self) -> dict[str, str]:
        return self._paths(OutputKind.PARAMETER_MUTATION)

    @property
    def user_inputs_to_mutate(self) -> dict[str, str]:
        return self._targets(OutputKind.INPUT_MUTATION)

    @property
    def backward_signature(self) -> BackwardSignature | None:
        if not self.training:
            return None
        return BackwardSignature(
            self._paths(OutputKind.GRADIENT_TO_PARAMETER),
            self._targets(OutputKind.GRADIENT_TO_INPUT),
            next(iter(self._paths(OutputKind.LOSS)), None),
        )

    def rename(self, names: Mapping[str, str] | None = None, /, **more: str) -> "Signature":
        """Return a signature in which inputs and outputs have other names, but the same paths."""
        names = {**(names or {}), **more}
        known = {spec.name for spec in (*self.input_specs, *self.output_specs)}
        for old, new in names.items():
            if old not in known:
                raise ShimError(
                    f"Can't rename {old!r}: nothing has that name. The inputs are "
                    f"{list(self.user_inputs)}, and the outputs {list(self.user_outputs)}."
                )
            check_name(new)

        def renamed(spec: Spec) -> Spec:
            target = spec.target and names.get(spec.target, spec.target)
            return dataclasses.replace(spec, name=names.get(spec.name, spec.name), target=target)

        return dataclasses.replace(
            self,
            input_specs=tuple(map(renamed, self.input_specs)),
            output_specs=tuple(map(renamed, self.output_specs)),
        )

    # Between the model's nested values and flat arrays, in the order of the user's specs

    def flatten_inputs(self, X: Any) -> list[Array]:
        texts = [spec for spec in self.user_input_specs if dtype_named(spec.dtype) == STRING]
        X = with_string_batches(
            X, [[n if isinstance(n, int) else None for n in x.shape] for x in texts]
        )
        flat = nesting.flatten(X, isinstance(self.input_structure, nesting.Sequences))
        arrays = nesting.arranged(flat, self.input_structure, "X")
        return list(map(_fitted, arrays, self.user_input_specs))

    def unflatten_outputs(self, arrays: Sequence[Array], inputs: Sequence[Array] = ()) -> Any:
        return nesting.unflatten(self.output_structure, arrays, self._mask(inputs))

    def _mask(self, inputs: Sequence[Array]) -> Array | None:
        if not inputs and any(
            x.mask is None for x in nesting.find_nodes(self.output_structure, nesting.Sequences)
        ):
            raise ShimError("These outputs are sequences. Pass the flat inputs too, for the mask.")
        return nesting.mask_of(self.input_structure, inputs) if inputs else None

    # Other forms

    def to_json(self) -> str:
        return stored.dumps(vars(self))

    @classmethod
    def from_json(cls, text: str | bytes) -> "Signature":
        return cls(**stored.loads(text))

    def __repr__(self) -> str:
        return table(self.input_specs, self.output_specs, self.tied)

    def _repr_html_(self) -> str:
        return diagram(self.input_specs, self.output_specs, self.tied, self.training)


def flatten_outputs(signature: Signature, Y: Any, inputs: Sequence[Array] = ()) -> list[Array]:
    """List the arrays of `Y` in the order of the signature.

    `inputs` are the flat inputs, which outputs that are sequences need for their mask.
    """
    mask = signature._mask(inputs)
    flat = nesting.flatten(Y, lengths=None if mask is None else mask.sum(axis=1).tolist())
    return nesting.arranged(flat, signature.output_structure, "Y")


def resize_inputs(
    signature: Signature, arrays: Sequence[Array], sizes: Mapping[str, int]
) -> list[Array]:
    """Make flat inputs of these ones' values, with some dimensions at other sizes."""
    names = [dimension.name for dimension in signature.dimensions]
    if unknown := [name for name in sizes if name not in names]:
        raise ShimError(f"There is no dimension {unknown[0]!r}. The dimensions are {names}.")
    shapes = [
        [sizes.get(str(dim), size) for dim, size in zip(spec.shape, array.shape, strict=True)]
        for spec, array in zip(signature.user_input_specs, arrays, strict=True)
    ]
    return nesting.resized_inputs(signature.input_structure, arrays, shapes)


def _fitted(array: Array, spec: Spec) -> Array:
    dtype = dtype_named(spec.dtype)
    if dtype == STRING and holds_strings(array):
        array = decoded(checked_strings(array, spec.path))
    pairs = zip(spec.shape, array.shape, strict=False)
    if (
        array.ndim != len(spec.shape)
        or any(isinstance(wanted, int) and wanted != size for wanted, size in pairs)
        or (dtype == STRING) != (array.dtype == STRING)
        or not (
            numpy.can_cast(array.dtype, dtype, "same_kind")
            or {array.dtype.kind, dtype.kind} <= {"i", "u"}
        )
    ):
        raise ShimError(
            f"{spec.path} is {array.dtype} {array.shape}, but the signature has {spec.dtype} "
            f"{shape_of(spec)}."
        )
    check_integers(array, dtype, spec.path)
    return array.astype(dtype, copy=False)


def check_name(name: Any) -> str:
    """Refuse a name that can't serve an ONNX value and a TensorFlow signature's argument."""
    if not isinstance(name, str) or not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name):
        raise ShimError(
            f"{name!r} can't be a name. Use ASCII letters, digits and underscores, and don't "
            "begin with a digit."
        )
    return name
