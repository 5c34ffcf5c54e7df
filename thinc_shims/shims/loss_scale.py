"""Loss scaling, which keeps the small gradients of a float16 pass from rounding to zero."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

from thinc_shims import _thinc
from thinc_shims.arrays import FLOAT32, Array, aligned_copy, all_finite, module_of
from thinc_shims.backend.builtin import Internals, VjpFunction
from thinc_shims.devices import Download, device_of
from thinc_shims.errors import ShimError


@dataclasses.dataclass
class LossScale:
    """The state of a dynamic loss scale.

    Gradients are scaled inside a backward pass only: what is stored or returned never is.
    """

    scale: float = 2.0**16
    good_steps: int = 0
    growth_factor: float = 2.0
    backoff_factor: float = 0.5
    growth_interval: int = 2000
    is_used: bool = False
    has_overflowed: bool = False
    _checks: tuple[Download, ...] = ()  # Whether the inputs' gradients were finite, in each pass.

    @classmethod
    def like(cls, scaler: Any) -> "LossScale | None":
        """Take the settings of a `thinc.api.PyTorchGradScaler`, or of torch's `GradScaler`."""
        if (settings := _thinc.scaler_settings(scaler)) is None:
            return None
        if not 0 < (scale := settings[0]) < math.inf:
            raise ShimError(f"The initial loss scale must be a positive number, not {scale}.")
        return cls(scale, 0, *settings[1:])

    @property
    def may_overflow(self) -> bool:
        """Whether the scale may be at fault for a non-finite gradient, and not the model."""
        return self.scale > 1

    def pull(
        self,
        internals: Internals,
        pullback: VjpFunction,
        outputs: Sequence[Any],
        gradients: Sequence[Any],
        share: float,
        retain_graph: bool,
    ) -> tuple[list[Any], list[tuple[Any, Array]]]:
        """Run a pullback on scaled gradients, and unscale what it returns."""
        backend, scale = internals.backend, self.scale
        internals.scale_held_gradients(scale)
        try:
            scaled = [x if x is None else x * scale for x in gradients]
            d_inputs, d_weights = pullback(outputs, scaled, scale * share, retain_graph)
        finally:
            internals.scale_held_gradients(1 / scale)
        self.is_used = True
        unscaled = {id(x): x for x in d_inputs if x is not None}
        for key in unscaled:  # This works in place if it can: a converter may read `x.grad`.
            unscaled[key] *= 1 / scale
        if self.may_overflow and unscaled:
            arrays = {key: backend.to_array(x) for key, x in unscaled.items()}
            is_finite = all_finite(list(arrays.values()))
            self._checks += (Download(is_finite),)
            # The layers below have done nothing wrong, and Thinc's own would be ruined. A GPU
            # makes this choice itself, so that the host needn't wait for it.
            if device_of(is_finite) is not None or not is_finite:
                for key, array in arrays.items():
                    chosen = module_of(array).where(is_finite, array, array.dtype.type(0))
                    unscaled[key] = backend.to_tensor(aligned_copy(chosen))
        return [unscaled.get(id(x)) for x in d_inputs], [
            (handle, backend.as_array(x) * FLOAT32.type(1 / scale)) for handle, x in d_weights
        ]

    def update(self, was_refused: bool) -> None:
        """Lower the scale after an overflow, and raise it after enough good steps."""
        if was_refused or self.settled().has_overflowed:
            self.scale = max(self.scale * self.backoff_factor, min(self.scale, 1.0))
            self.good_steps = 0
        elif self.is_used:
            self.good_steps += 1
            if self.good_steps >= self.growth_interval:
                self.scale, self.good_steps = self.scale * self.growth_factor, 0
        self.is_used, self.has_overflowed, self._checks = False, False, ()

    def settled(self) -> "LossScale":
        """Take in the answers that a GPU has yet to give."""
        self.has_overflowed = self.has_overflowed or not all(x.read() for x in self._checks)
        self._checks = ()
        return self

    def __getstate__(self) -> dict[str, Any]:
        return vars(self.settled())
