"""Keeping the programs of `paddle.jit.to_static` in step with their layer."""

import contextlib
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

from paddle import nn

from thinc_shims.backend.trace_cache import BoundedCache

from . import _compat
from .variables import NamedTensor, dropout_rates


def static_functions(layers: Sequence[nn.Layer]) -> list[Any]:
    """Find the layers' methods that went through `to_static`."""
    static, found = _compat.static_class(), []
    decorated: dict[type, list[str]] = {}
    for layer in layers:
        kind = type(layer)
        if kind not in decorated:
            own = [base for base in kind.__mro__ if not base.__module__.startswith("paddle.")]
            decorated[kind] = [name for base in own for name in _names(base, static)]
        found += [getattr(layer, name) for name in (*decorated[kind], *_names(layer, static))]
    return [function for function in found if isinstance(function, static)]


def _names(obj: Any, kind: type) -> list[str]:
    return [name for name, value in vars(obj).items() if isinstance(value, kind)]


class ProgramCaches:
    """One set of Paddle's caches for each state of a layer.

    A program has the sublayers' modes and dropout rates built in, and which parameters there
    are and which of them train. Paddle would go on using it when any of these has changed.
    """

    def __init__(self) -> None:
        self._caches: BoundedCache[dict[Any, Any]] = BoundedCache(8)

    @contextlib.contextmanager
    def current(
        self,
        functions: Sequence[Any],
        layers: Sequence[nn.Layer],
        named: Sequence[NamedTensor],
    ) -> Iterator[None]:
        """Make Paddle use the caches for the layers' present state inside the block."""
        parameters = [each.tensor for each in named if each.kind != "transient"]
        key: Hashable = (
            tuple((layer, layer.training) for layer in layers),
            tuple(getattr(layer, name) for layer, name in dropout_rates(layers)),
            tuple((id(each), each.stop_gradient, each.dtype, *each.shape) for each in parameters),
        )
        # The entry holds the tensors, so that their ids stay theirs.
        caches = self._caches.get(key) or self._caches.put(key, {None: parameters})
        with contextlib.ExitStack() as stack:
            for owner, name, make in _compat.program_caches(functions):
                if owner not in caches:
                    caches[owner] = make()
                stack.enter_context(_compat.swapped(owner, name, caches[owner]))
            yield
