"""The limits on nested values, which keep a small one from demanding great work."""

from collections.abc import Callable, Collection
from typing import Any

from .errors import ShimError

MAX_ONNX_BYTES = 2**31 - 1
"""The size of the largest protocol buffer, and so of an ONNX file."""

MAX_NESTING = 100
MAX_REPEATED = 10_000_000


def check_nesting(
    root: Any,
    items_of: Callable[[Any], Collection[Any] | None],
    name: str,
    max_depth: int = MAX_NESTING,
) -> None:
    """Refuse a value that holds itself, is too deep, or is huge once shared parts are repeated.

    `items_of` gives a container's items, and None for a leaf. Each container is walked only once.
    """
    # By id: the container, which keeps that id taken, its levels, and its items at all levels.
    known: dict[int, tuple[Any, int, int]] = {}
    repeated = 0

    def measure(obj: Any, items: Collection[Any], depth: int) -> None:
        nonlocal repeated
        known[id(obj)] = obj, 0, 0
        levels, size = 0, len(items)
        for item in items:
            if id(item) in known:
                if not known[id(item)][1]:
                    raise ShimError(f"{name} holds itself. Pass a value without that loop.")
                repeated += known[id(item)][2]
            elif (inner := items_of(item)) is None:
                continue
            elif depth < max_depth:
                measure(item, inner, depth + 1)
            _, below, count = known.get(id(item), (item, 1, 0))
            if depth + below > max_depth:
                raise ShimError(f"{name} is nested over {max_depth} levels deep. Flatten it.")
            levels, size = max(levels, below), size + count
        if repeated > MAX_REPEATED:
            raise ShimError(
                f"{name} holds the same containers so often that over {MAX_REPEATED:,} items "
                "would be repeated. Hold each once, or use an array."
            )
        known[id(obj)] = obj, levels + 1, size

    if (items := items_of(root)) is not None:
        measure(root, items, 1)
