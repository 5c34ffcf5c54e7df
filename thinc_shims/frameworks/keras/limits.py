"""The limits on the input shapes in a saved config, by which layers size their weights."""

import math
from typing import Any

from thinc_shims.backend.tensors import MAX_EXAMPLE_AXES

MAX_AXIS = 2**26
MAX_ROW = 2**31


def check_shapes(value: Any, is_model_input: bool) -> None:
    """Refuse a shape, or any in a structure of them, that no real model takes.

    Only a model's own input is limited as a whole, since its layers may widen it.
    """
    if isinstance(value, dict):
        value = list(value.values())
    elif not isinstance(value, list | tuple):
        return
    elif all(size is None or isinstance(size, int | float) for size in value):
        sizes = [size or 1 for size in value]
        if (
            len(sizes) > MAX_EXAMPLE_AXES
            or not all(-1 <= size <= MAX_AXIS for size in sizes)
            or (is_model_input and math.prod(map(abs, sizes[1:])) > MAX_ROW)
        ):
            raise ValueError(
                f"its saved input shape starts with {tuple(value[:8])}, but may have at most "
                f"{MAX_EXAMPLE_AXES} axes of 0 to {MAX_AXIS:,}, and {MAX_ROW:,} values in a row. "
                "Build the model in code, and load its weights."
            )
    for item in value:
        check_shapes(item, is_model_input)
