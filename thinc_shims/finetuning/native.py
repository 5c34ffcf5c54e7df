"""Making one of Thinc's own layers obey its weights' settings.

`Model.finish_update` steps all layers itself, and gives a layer no hook but `has_grad`. So a layer
that has settings is given a subclass of its own class.
"""

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, cast

from thinc.backends import get_array_ops
from thinc.model import Model
from thinc.types import Unserializable

from thinc_shims import _thinc
from thinc_shims.arrays import FLOAT32, Array, aligned_copy, module_of
from thinc_shims.interrupts import uninterrupted
from thinc_shims.optimizers.groups import DEFAULT_GROUP, ParamGroup, drop_state, in_group
from thinc_shims.optimizers.step import Update, check_group, refuse_optimizer, step
from thinc_shims.optimizers.stock import warn_of_skipped_step
from thinc_shims.row_gradient import RowGradient
from thinc_shims.shims.settings import Settings
from thinc_shims.shims.views import SETTINGS

_Base = Model if TYPE_CHECKING else object


def own_settings(node: Model) -> Settings:
    """Return a layer's settings, and have it obey them from now on."""
    if SETTINGS not in node.attrs:
        # The attributes and `init` go with the layer into Thinc's copies and resized layers.
        node.attrs[SETTINGS] = Unserializable(Settings())
        node.init = functools.partial(_initialize, node.init)
    return _obeying(node).attrs[SETTINGS].obj


def _initialize(init: Callable[..., Any], model: Model, X: Any = None, Y: Any = None) -> Any:
    return init(_obeying(model), X=X, Y=Y)


def _obeying(node: Model) -> Model:
    if SETTINGS in node.attrs and not isinstance(node, _WithSettings):
        node.__class__ = _subclass(cast(Any, type(node)))
    return node


@functools.cache
def _subclass(cls: Any) -> type:
    return type(cls.__name__, (_WithSettings, cls), {"__slots__": (), "__module__": __name__})


def _new(cls: Any) -> Model:
    return cls.__new__(_subclass(cls))


class _WithSettings(_Base):  # type: ignore[valid-type,misc]
    __slots__ = ()

    def inc_grad(self, name: str, value: Array) -> None:
        if name not in self.attrs[SETTINGS].obj.frozen:
            super().inc_grad(name, value)

    def set_grad(self, name: str, value: Array) -> None:
        if name not in self.attrs[SETTINGS].obj.frozen:
            super().set_grad(name, value)

    def has_grad(self, name: str) -> bool:
        """Answer as usual, but take a grouped weight's step in `finish_update`, and say no."""
        has_gradient = super().has_grad(name)
        if (optimizer := _thinc.finishing_optimizer()) is None:
            return has_gradient
        if not callable(optimizer):
            refuse_optimizer(optimizer)
        settings = self.attrs[SETTINGS].obj
        if name in settings.frozen:
            drop_state(optimizer, (self.id, name))
            return False
        if not has_gradient or (group := settings.group(name)) == DEFAULT_GROUP:
            return has_gradient
        check_group(optimizer, group, f"{self.name}/{name}")
        with uninterrupted():
            take_step = step_rows if group.sparse else _step
            arrays = self.get_param(name), self.get_grad(name)
            self.set_param(name, take_step(optimizer, (self.id, name), *arrays, group))
        return False

    def _copy(self, seen: Any = None) -> Any:
        return _obeying(super()._copy(seen))

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        # Pickle can't find this class by its name.
        return _new, (type(self).__bases__[1],), *object.__reduce_ex__(self, 2)[2:]


def _step(optimizer: Any, key: Any, weights: Array, gradient: Array, group: ParamGroup) -> Array:
    with in_group(optimizer, group):
        return optimizer(key, weights, gradient)[0]


def step_rows(
    optimizer: Any, key: Any, weights: Array, gradient: Array, group: ParamGroup
) -> Array:
    """Step the rows whose gradient is not zero. Thinc's layers give a gradient for all."""
    sparse = RowGradient.of_dense(gradient)
    if not sparse.values.size:
        return weights
    rows = aligned_copy(weights[sparse.rows], FLOAT32)
    is_refused = step(optimizer, [Update(key, rows, sparse.values, rows, group, sparse)])
    gradient[sparse.rows] = 0
    if is_refused:
        warn_of_skipped_step(key)
        return weights
    weights[sparse.rows] = rows
    if (averages := optimizer.averages) is not None:
        if key not in averages:
            averages[key] = module_of(weights).zeros(weights.shape, FLOAT32)
        get_array_ops(weights).update_averages(averages[key], weights, optimizer.nr_update[key])
    return weights
