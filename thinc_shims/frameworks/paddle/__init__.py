"""Paddle layers, eager or static."""

from typing import Any

from thinc_shims.framework import Framework


class _NotToStatic:
    """A stand-in for the mark of `paddle.jit.not_to_static`, for use before any import."""

    def need_transform(self, mode: Any) -> bool:
        return False

    def need_capture_control_flow(self) -> bool:
        return False


FRAMEWORK = Framework(
    "paddle",
    packages=("paddle",),
    tensor_types=(("paddle", "Tensor"), ("paddle", "Value")),
    control_flow_errors=(("paddle", "EOFException"),),
    out_of_memory_texts=("ResourceExhaustedError", "(ResourceExhausted)"),
    unconverted_marks={"___jit_transform_options___": _NotToStatic()},
)
