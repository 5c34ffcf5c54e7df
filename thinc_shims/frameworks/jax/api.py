"""The public names for JAX. Importing this file imports no framework."""

from collections.abc import Callable
from typing import Any

from thinc.model import Model

from thinc_shims.backend.contract import Backend
from thinc_shims.backend.lookup import backend_among
from thinc_shims.hosting.guest import WeightsOwner
from thinc_shims.hosting.host import make_host
from thinc_shims.layers.wrapper import wrap
from thinc_shims.shims.shim import FrameworkShim

from . import FRAMEWORK


class JaxShim(FrameworkShim):
    def _new_backend(self, module: Any) -> Backend:
        return backend_among(module, type(self).__name__, "jax")(module)


SHIM = JaxShim


def JaxWrapper(apply: Callable, params: Any, **options: Any) -> Model[Any, Any]:
    """Make a Thinc layer of `apply(params, *inputs)`. It takes the options of `wrap`."""
    return wrap(FRAMEWORK.module("backend").JaxFunction(apply, params), **options)


def as_jax(model: Model, *, owner: WeightsOwner = "host", output_shape: Any = None) -> Any:
    """Make a JAX callable of an initialized Thinc model. The options are as in `as_keras`.

    `hosted(x)` uses the current weights, and `hosted.apply(params, x)` those in a dict such as
    `hosted.params`. Both take `training=True`.
    """
    return make_host(FRAMEWORK.host, model, owner, output_shape)
