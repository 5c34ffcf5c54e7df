"""A module's own part in saving and loading: its state dict hooks, overrides and extra state."""

import collections
import copy
import inspect
from collections.abc import Hashable, Iterable
from typing import Any

import torch
from torch.nn.parameter import is_lazy

from thinc_shims.arrays import aligned_copy
from thinc_shims.backend import flat_hooks, hooks
from thinc_shims.backend.hooks import Differences, Record, SavedState, Undo

from . import _compat, state_values
from ._compat import hidden_changes

_METHODS = (
    *_compat.STATE_METHODS,
    *("state_dict", "load_state_dict", "get_extra_state", "set_extra_state"),
)
# The code of these only serves lazy layers, hosts, and files from before torch 0.4.
_STOCK = ("torch.nn.modules.", "torch.jit.", "thinc_shims.frameworks.")
_FIRST_VERSION = {"version": 1}


class TorchHooks(hooks.StateHooks):
    """Saving through `state_dict`, and loading through `load_state_dict`."""

    def _has_code(self) -> bool:
        layers = self.backend.contents.layers
        return _compat.has_state_hooks(layers) or any(
            hooks.overrides(layer, _METHODS, _STOCK) for layer in layers
        )

    def are_needed(self, record: Record | None) -> bool:
        return "keys" in (record or ()) or self._has_code()

    def _state_dict(self) -> tuple[dict[str, Any], Record]:
        """Return the module's state dict and its metadata, both with plain paths."""
        state = _compat.uncompiled(self.backend.module).state_dict()
        plain = {_compat.plain_path(key): x for key, x in state.items()}
        return {key: x for key, x in plain.items() if not is_lazy(x)}, plain_metadata(state)

    def save(self) -> tuple[dict[str, Any] | None, Record | None]:
        state, record = self._state_dict()
        if not self._has_code():
            return None, record
        extra, record["keys"] = self._split(state)
        return extra or None, record

    def _split(self, state: dict[str, Any]) -> tuple[dict[str, Any], list[Any]]:
        handles = self.handles()
        for path, handle in handles.items():
            # Without an address to compare, an entry under a variable's path is that variable.
            if _identity(handle) == id(handle) and _is_like(state.get(path), handle):
                state[path] = handle
        return flat_hooks.split_state(state, handles, _identity)

    def load(self, saved: SavedState) -> Differences:
        module, handles = _compat.uncompiled(self.backend.module), self.handles()
        saved = saved._replace(extra={_compat.plain_path(k): x for k, x in saved.extra.items()})
        if saved.record is None:
            saved = (
                flat_hooks.completed(self, saved) if saved.is_plain else self._with_record(saved)
            )
        record = saved.record or {}
        keys = record.get("keys")
        state = flat_hooks.joined_state(
            saved, keys, lambda path: self._tensor(saved, path, handles)
        )
        assigned = flat_hooks.assign_left_out(self.backend, saved, handles, state)
        for path, handle in handles.items():
            if saved.shapes.get(path, handle.shape) != handle.shape:
                handle.data = handle.data.clone()  # torch can't resize what NumPy has seen.
        with hidden_changes(list(handles.values())):
            missing, unused = _load_state_dict(module, _native_state(module, state, record))
        renamed = {key for key, path in keys or () if path in assigned}
        unused = [key for key in unused if key not in renamed]
        if not saved.extra.keys().isdisjoint(unused):  # Its code may save what it never loads.
            own = self._state_dict()[0]
            unused = [key for key in unused if key not in own]
        return Differences([key for key in missing if key not in assigned], unused)

    def _with_record(self, saved: SavedState) -> SavedState:
        """Take data without a record to be from a module like this one, if it has its paths."""
        if saved.shapes.keys() != self.handles().keys():
            return saved
        state, record = self._state_dict()
        # Such data has no buffer that isn't persistent, even if the module's code saves it.
        unsaved = [x for _, x, kind in self.backend.variables() if kind == "transient"]
        identities = set(map(_identity, unsaved))
        extra = {key: x.clone() for key, x in state.items() if _identity(x) in identities}
        extra |= saved.extra
        paths = {key: path or key for key, path in self._split(state)[1]}
        keys = {key: path for key, path in paths.items() if path in saved.shapes}
        record["keys"] = list((keys | dict.fromkeys(extra)).items())
        return saved._replace(extra=extra, record=record)

    def _tensor(self, saved: SavedState, path: str, handles: dict[str, Any]) -> torch.Tensor:
        # The clone is torch's own memory, which a hook may keep and resize.
        tensor = self.backend.to_tensor(aligned_copy(saved.read(path))).clone()
        layout = handles[path].layout if path in handles else torch.strided
        return tensor if layout is torch.strided else tensor.to_sparse(layout=layout)

    def layers(self) -> Iterable[Any]:
        return self.backend.contents.layers

    def keep(self, obj: Any, is_saved: bool) -> Undo | None:
        return keep_tensor(obj, is_saved) if isinstance(obj, torch.Tensor) else None

    def reduce(self, value: Any) -> tuple[str, Any] | None:
        return state_values.reduce(value)

    def rebuild(self, kind: str, parts: Any) -> Any:
        make = state_values.MAKERS.get(kind)
        return super().rebuild(kind, parts) if make is None else make(parts)


def plain_metadata(state: Any) -> Record:
    """Make the record of a state dict's metadata, which by default says version 1."""
    found = _compat.metadata_of(state)
    if found is None:
        return {}
    plain = {_compat.plain_path(f"{name}.")[:-1]: item for name, item in found.items()}
    return {"metadata": {name: item for name, item in plain.items() if item != _FIRST_VERSION}}


def _identity(value: Any) -> Hashable:
    is_plain = type(value) in (torch.Tensor, torch.nn.Parameter) and not value.is_quantized
    if not is_plain or value.layout is not torch.strided or not value.numel():
        return id(value)
    return value.data_ptr(), value.shape, value.stride(), value.dtype, value.device


def _is_like(value: Any, tensor: torch.Tensor) -> bool:
    is_tensor = isinstance(value, torch.Tensor)
    return is_tensor and (value.shape, value.dtype) == (tensor.shape, tensor.dtype)


def _native_state(module: torch.nn.Module, state: dict[str, Any], record: Record) -> Any:
    """Make the state dict for this module, with the steps that `torch.compile` adds to paths."""
    names = [name for name, _ in module.named_modules(remove_duplicate=False)]
    plain = {name: _compat.plain_path(f"{name}.")[:-1] for name in names}
    prefixes = {short: name for name, short in plain.items()}  # The innermost comes last.

    def native(key: str) -> str:
        prefix = key
        while prefix:
            prefix = prefix.rpartition(".")[0]
            if prefix in prefixes:
                return prefixes[prefix] + key[len(prefix) :]
        return key

    result = collections.OrderedDict((native(key), value) for key, value in state.items())
    if (metadata := record.get("metadata")) is not None:
        items = {name: metadata.get(short, _FIRST_VERSION) for name, short in plain.items()}
        _compat.set_metadata(result, {name: copy.deepcopy(x) for name, x in items.items()})
    return result


def _load_state_dict(module: torch.nn.Module, state: Any) -> Differences:
    # An override may return nothing, so a last hook collects the keys.
    found: list[Any] = []
    parameters = inspect.signature(module.load_state_dict).parameters.values()
    takes_strict = any(x.name == "strict" or x.kind is x.VAR_KEYWORD for x in parameters)
    with module.register_load_state_dict_post_hook(lambda _, keys: found.append(keys)):
        result = module.load_state_dict(state, **({"strict": False} if takes_strict else {}))
    keys = result if hasattr(result, "missing_keys") or not found else found[-1]
    missing, unused = getattr(keys, "missing_keys", ()), getattr(keys, "unexpected_keys", ())
    return Differences(*[list(map(_compat.plain_path, each)) for each in (missing, unused)])


def keep_tensor(tensor: torch.Tensor, is_saved: bool) -> Undo:
    """Return the function that undoes any later change to a tensor, as `StateHooks.keep` does."""
    cls, trains, data = type(tensor), tensor.requires_grad, tensor.data
    is_dense = not is_lazy(tensor) and tensor.layout is torch.strided and not tensor.is_meta
    value = data.clone() if is_dense and not is_saved else None

    def undo() -> None:
        if value is not None and not torch.equal(data, value):
            data.copy_(value)
        if not is_saved:
            tensor.data = data
        tensor.__class__ = cls  # A lazy tensor changes its class.
        if tensor.requires_grad != trains:
            tensor.requires_grad = trains

    return undo
