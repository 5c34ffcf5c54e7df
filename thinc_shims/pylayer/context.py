"""The `ctx` of a PyLayer's methods."""

from typing import Any


class ContextState:
    """The record of what the methods of a context were told."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.saved: tuple | None = None
        self.constants: tuple = ()
        self.materialize = True


class Context:
    """The carrier of values from `forward` to `backward`. All other attributes are the user's."""

    def __init__(self, state: ContextState) -> None:
        self._pylayer_notes = state

    def __repr__(self) -> str:
        return self._pylayer_notes.name

    def save_for_backward(self, *tensors: Any) -> None:
        """Keep tensors, or nested structures of them, for `saved_tensor`."""
        self._pylayer_notes.saved = tensors

    def saved_tensor(self) -> tuple | None:
        """Return the arguments of `save_for_backward`, or None if it wasn't called."""
        return self._pylayer_notes.saved

    def mark_non_differentiable(self, *outputs: Any) -> None:
        """Let no gradient flow through these outputs. `backward` still takes one for each."""
        self._pylayer_notes.constants = (*self._pylayer_notes.constants, *outputs)

    def mark_not_inplace(self, *inputs: Any) -> None:
        """Have these inputs come back as new tensors if they are returned.

        Every input does, as nothing else is possible where tensors are immutable.
        """

    def set_materialize_grads(self, value: bool) -> None:
        """Choose whether `backward` gets zeros or None for an output that has no gradient."""
        self._pylayer_notes.materialize = bool(value)
