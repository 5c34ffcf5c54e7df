"""Parameter groups: what a weight's step does differently from its optimizer's settings."""

import contextlib
import math
import numbers
from collections.abc import Iterator
from typing import Any, NamedTuple

from thinc.optimizers import Optimizer

from thinc_shims.errors import ShimError

from .table import Key

STATE_TABLES = ("mom1", "mom2", "averages", "nr_update", "last_seen")


class ParamGroup(NamedTuple):
    """The settings of one weight's step."""

    lr_scale: float = 1.0
    L2: float | None = None
    """The weight decay or penalty. With None it is the optimizer's."""

    sparse: bool = False


DEFAULT_GROUP = ParamGroup()


def checked_settings(**given: Any) -> dict[str, Any]:
    """Check values for the fields of a `ParamGroup`, and return those that aren't None."""
    checked: dict[str, Any] = {}
    for name, value in given.items():
        if value is None:
            continue
        if name == "sparse":
            if value not in (True, False):
                raise ShimError(f"sparse must be True or False, not {value!r}.")
        elif isinstance(value, bool) or not isinstance(value, numbers.Real):
            raise ShimError(
                f"{name} must be a number, not {value!r}. A schedule goes to the optimizer."
            )
        elif not 0 <= float(value) < math.inf:
            raise ShimError(f"{name} must be a finite number from 0 up, not {value!r}.")
        checked[name] = bool(value) if name == "sparse" else float(value)
    return checked


@contextlib.contextmanager
def in_group(optimizer: Any, group: ParamGroup) -> Iterator[None]:
    """Give an optimizer a group's rate and decay inside the block.

    Its own `lr_scale` argument would not do, because Thinc's RAdam ignores that.
    """
    if group == DEFAULT_GROUP:
        yield
        return
    rate, decay = optimizer.learn_rate, optimizer.L2
    try:
        optimizer.learn_rate = rate * group.lr_scale
        optimizer.L2 = decay if group.L2 is None else group.L2
        yield
    finally:
        optimizer.learn_rate, optimizer.L2 = rate, decay


def drop_state(optimizer: Any, key: Key) -> None:
    """Remove all that a Thinc optimizer holds for one weight."""
    if isinstance(optimizer, Optimizer) and key in optimizer.nr_update:
        for name in STATE_TABLES:
            (getattr(optimizer, name) or {}).pop(key, None)
