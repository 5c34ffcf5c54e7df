"""What hosts and PyLayers need around `paddle.autograd.PyLayer`."""

import weakref
from collections.abc import Sequence
from typing import Any

import paddle

from thinc_shims.errors import ShimError


def refuse_second_backward(outputs: Sequence[paddle.Tensor], held: Any) -> None:
    """Raise an error where Paddle would crash on a PyLayer whose context it has freed.

    `Tensor.backward` frees it even with `retain_graph=True`, and with it the object `held`.
    """
    is_alive = weakref.ref(held)

    def check(_gradient: paddle.Tensor) -> None:
        if is_alive() is None:
            raise ShimError(
                "Paddle can't run Tensor.backward twice through a PyLayer or a hosted model, even "
                "with retain_graph=True. Add the losses and call it once, or use paddle.grad."
            )

    for tensor in outputs:
        if not tensor.stop_gradient:
            tensor.register_hook(check)
