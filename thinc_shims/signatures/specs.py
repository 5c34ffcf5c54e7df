"""The parts of a signature."""

import dataclasses
import enum

Shape = tuple[int | str, ...]


class _Kind(str, enum.Enum):
    def __str__(self) -> str:
        return self.value


class InputKind(_Kind):
    PARAMETER = "parameter"
    BUFFER = "buffer"
    CONSTANT = "constant"
    RNG_STATE = "rng_state"
    USER_INPUT = "user_input"


class OutputKind(_Kind):
    PARAMETER_MUTATION = "parameter_mutation"
    BUFFER_MUTATION = "buffer_mutation"
    INPUT_MUTATION = "input_mutation"
    USER_OUTPUT = "user_output"
    LOSS = "loss"
    GRADIENT_TO_PARAMETER = "gradient_to_parameter"
    GRADIENT_TO_INPUT = "gradient_to_input"


@dataclasses.dataclass(frozen=True)
class Spec:
    """One array that goes in or comes out."""

    kind: InputKind | OutputKind
    name: str
    path: str
    """Its place in the model, or in `X` or `Y`. A mutation or gradient has its input's."""

    dtype: str
    shape: Shape
    """Its sizes, among which a string is a dynamic dimension."""

    persistent: bool | None = None
    """Whether a buffer is saved."""

    trainable: bool | None = None
    """Whether a parameter is not frozen."""

    target: str | None = None
    """The name of the input that a mutation or gradient belongs to."""

    @property
    def is_returned(self) -> bool:
        """Whether it is part of `Y`. A loss that a layer adds by itself is not."""
        return self.kind in (OutputKind.USER_OUTPUT, OutputKind.LOSS) and self.path[:1] == "Y"


@dataclasses.dataclass(frozen=True)
class Dimension:
    """A dynamic dimension of the user's inputs."""

    name: str
    example: int
    sizes: tuple[int, ...]
    """The sizes at which the model was seen to run, in order."""


@dataclasses.dataclass(frozen=True)
class BackwardSignature:
    gradients_to_parameters: dict[str, str]
    gradients_to_user_inputs: dict[str, str]
    loss_output: str | None
    """The name of the loss, or None where the caller supplies `dY`, as to `backprop(dY)`."""
