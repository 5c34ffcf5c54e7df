"""The public names for Paddle. Importing this file imports no framework."""

from typing import Any

from thinc.model import Model

from thinc_shims.backend.contract import Backend
from thinc_shims.backend.lookup import backend_among
from thinc_shims.hosting.guest import WeightsOwner
from thinc_shims.hosting.host import make_host
from thinc_shims.layers.wrapper import wrap
from thinc_shims.shims.shim import FrameworkShim

from . import FRAMEWORK


class PaddleShim(FrameworkShim):
    """The shim for a `paddle.nn.Layer`."""

    def _new_backend(self, module: Any) -> Backend:
        return backend_among(module, type(self).__name__, "paddle")(module)


SHIM = PaddleShim


def PaddleWrapper(layer: Any, **options: Any) -> Model[Any, Any]:
    """Make a Thinc layer of a `paddle.nn.Layer`. It takes the options of `wrap`."""
    if layer is not None:
        backend_among(layer, "PaddleWrapper", "paddle")
    return wrap(layer, **options)


def as_paddle(model: Model, *, owner: WeightsOwner = "host") -> Any:
    """Make a `paddle.nn.Layer` of an initialized Thinc model. `owner` is as in `as_torch`."""
    return make_host(FRAMEWORK.host, model, owner)
