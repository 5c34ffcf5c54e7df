"""Thinc's own `PyTorchShim`, and the subclass of it in spacy-transformers."""

import copy
import io
from collections.abc import Mapping

import numpy
import srsly
import torch
from thinc.shims import PyTorchShim, Shim
from thinc.shims.pytorch import default_deserialize_torch_model, default_serialize_torch_model

from thinc_shims import _thinc
from thinc_shims.arrays import aligned_copy
from thinc_shims.shims.views import ThincShimSupport

from .tensors import to_tensor

_STOCK_CALLBACKS = default_serialize_torch_model, default_deserialize_torch_model


def _saves_as(shim: Shim, package: str) -> bool:
    methods = type(shim).to_bytes, type(shim).from_bytes
    return all(method.__module__.startswith(package) for method in methods)


def _is_hugging_face(shim: Shim) -> bool:
    """Tell whether the shim saves a config and a tokenizer, and makes a new model of them."""
    return _saves_as(shim, "spacy_transformers.")


class TorchShimSupport(ThincShimSupport):
    def accepts(self, shim: Shim) -> bool:
        if type(shim).finish_update is not PyTorchShim.finish_update:
            return False
        return isinstance(_thinc.model_in(shim), torch.nn.Module | None)

    def is_transparent(self, shim: Shim) -> bool:
        is_stock = _saves_as(shim, PyTorchShim.__module__)
        return _is_hugging_face(shim) or (is_stock and _thinc.callbacks(shim) == _STOCK_CALLBACKS)

    def shell(self, shim: Shim) -> bytes | None:
        if not _is_hugging_face(shim):
            return None
        return _thinc.with_model(shim, torch.nn.Module()).to_bytes()

    def is_same_shell(self, first: bytes, second: bytes) -> bool:
        # The tokenizer's files come in the order of a folder's listing.
        return srsly.msgpack_loads(first) == srsly.msgpack_loads(second)

    def rebuilt(self, shim: Shim, shell: bytes, arrays: Mapping[str, numpy.ndarray]) -> Shim:
        cpu, state = torch.device("cpu"), io.BytesIO()
        torch.save({path: to_tensor(aligned_copy(x), cpu) for path, x in arrays.items()}, state)
        message = {**srsly.msgpack_loads(shell), "state": state.getvalue()}
        return copy.copy(shim).from_bytes(srsly.msgpack_dumps(message))


SUPPORT = TorchShimSupport()
