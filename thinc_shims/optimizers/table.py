"""How the kernels find their arrays: through tables of addresses, with a row for each tensor.

The weights lie wherever their framework put them. The caller keeps all arrays alive.
"""

from collections.abc import Sequence
from typing import NamedTuple

from thinc_shims.devices import Device

Key = tuple[int, str]

# The columns of the table of tensors, of that of their state, and of that of their settings.
SIZE, WEIGHTS, GRADIENT, RESULT = range(4)
MOM1, MOM2, AVERAGE = range(3)
RULE, RATE, SHARE, PENALTY, DECAY, SCALE = range(6)

PLAIN, MOMENTUM, ADAPTIVE = range(3)

_MAX_AVERAGE_DECAY = 0.9999


def average_decay(count: int) -> float:
    """Return the share of a moving average that a tensor's nth update keeps."""
    return min((1 + count) / (10 + count), _MAX_AVERAGE_DECAY)


Shared = tuple[float, float, float]
"""The settings that all tensors have in common: beta1, beta2 and eps."""


class Tensors(NamedTuple):
    """C-contiguous float32 tensors on one device, none of which is empty."""

    keys: Sequence[Key]
    shapes: Sequence[Sequence[int]]
    device: Device


Addresses = tuple[Sequence[int], Sequence[int], Sequence[int]]
"""Those of the weights, the gradients and the results. Only results are written; they may be the
weights."""
