"""The backend for an ONNX model, which has no variables and gives no gradients."""

import os
from collections.abc import Sequence
from typing import Any

import numpy
import onnx
from thinc.types import ArgsKwargs

from thinc_shims import pytree
from thinc_shims.arrays import Array, is_float, on
from thinc_shims.backend.builtin import BuiltinBackend, Mode, VjpFunction
from thinc_shims.backend.contract import Gradients, Variable
from thinc_shims.errors import LoadError, ShimError
from thinc_shims.interrupts import interruptible
from thinc_shims.strings import STRING, DeclaredShape

from .calling import feed_of
from .files import read_file
from .model import OnnxModel

_GRAPH = "graph"


class OnnxBackend(BuiltinBackend):
    """Its tensors are NumPy's arrays, which onnxruntime itself copies to a GPU and back."""

    name = "onnx"
    passes_masks = True
    is_trainable = False
    takes_strings = True

    module: OnnxModel

    def __init__(self, module: Any) -> None:
        if isinstance(module, onnx.ModelProto):
            module = OnnxModel(module.SerializeToString())
        super().__init__(module if isinstance(module, OnnxModel) else OnnxModel(read_file(module)))

    @classmethod
    def accepts(cls, module: Any) -> bool:
        return isinstance(module, OnnxModel | onnx.ModelProto | str | os.PathLike)

    def is_tensor(self, obj: Any) -> bool:
        return isinstance(obj, numpy.ndarray)

    def to_tensor(self, array: Array) -> numpy.ndarray:
        return on(numpy, array)

    def to_array(self, tensor: Any) -> Array:
        return tensor

    def copy_in(self, array: numpy.ndarray) -> numpy.ndarray:
        return array  # onnxruntime never writes to it.

    def input_dtype(self, dtype: numpy.dtype) -> numpy.dtype:
        return dtype  # Each input has a type of its own.

    def string_inputs(self) -> list[DeclaredShape]:
        return [each.shape for each in self.module.inputs if each.dtype == STRING]

    def infer(self, inputs: ArgsKwargs, mode: Mode) -> Any:
        feed = feed_of(self.module, inputs, mode)
        with interruptible():
            outputs = self.module.session.run(feed)
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    def record(self, inputs: ArgsKwargs, mode: Mode) -> tuple[Any, VjpFunction]:
        arrays = pytree.leaves(inputs, self.is_tensor)

        def backward(*_: Any) -> Gradients:
            if any(is_float(array.dtype) for array in arrays):
                raise ShimError(
                    "An ONNX model has no gradient to give for its inputs. To train only the "
                    "layers behind it, pass stop_gradient=True to wrap."
                )
            return [None] * len(arrays), ()

        return self.infer(inputs, mode), backward

    # The weights are part of the graph.

    def variables(self) -> Sequence[Variable]:
        return ()

    def read(self, handle: Any) -> Array:
        raise KeyError(handle)

    def write(self, handle: Any, array: Array) -> None:
        raise KeyError(handle)

    def set_dropout(self, rate: float) -> None:
        """Do nothing. spaCy sets a rate on all layers, and this one always runs as in `predict`."""

    @property
    def gpu_id(self) -> int | None:  # type: ignore[override]
        return self.module.gpu_id

    def to_device(self, gpu_id: int | None) -> None:
        self.module.move(gpu_id)

    def fence(self) -> None:
        """Do nothing, since a run returns only when its outputs are on the host."""

    # Saving

    def architecture(self) -> dict[str, Any]:
        return {"kind": "onnx"}

    @classmethod
    def rebuild(cls, architecture: dict[str, Any]) -> OnnxModel:
        return OnnxModel()

    def extra_state(self) -> dict[str, Any]:
        return {_GRAPH: self.module.graph}

    def set_extra_state(self, state: dict[str, Any]) -> None:
        if not isinstance(graph := state[_GRAPH], bytes):
            raise LoadError(f"The saved graph is a {type(graph).__name__}, and not bytes.")
        if graph != self.module.graph:
            self.module.load(graph)

    def packages(self) -> set[str]:
        return {"onnx", "onnxruntime"}
