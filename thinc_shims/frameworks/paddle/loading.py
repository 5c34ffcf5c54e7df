"""A layer's own part in saving and loading: its state dict hooks and overrides.

As in Paddle, overrides count only on the outermost layer, and hooks on any.
"""

import re
import warnings
from collections.abc import Iterable
from typing import Any

import paddle

from thinc_shims.arrays import aligned_copy, is_float
from thinc_shims.backend import flat_hooks, hooks
from thinc_shims.backend.hooks import Differences, Record, SavedState, Undo
from thinc_shims.errors import LoadError

from . import _compat, tensors

# The last is Paddle's copy of torch's method, and the two before it are other names of the first.
_LOADERS = ("set_state_dict", "set_dict", "load_dict", "load_state_dict")
_STOCK = ("paddle.", "thinc_shims.frameworks.")
_SKIPPED = re.compile(r"Skip loading for (\S+)\. (.*)", re.DOTALL)


class PaddleHooks(hooks.StateHooks):
    """Saving through `state_dict`, and loading through `set_state_dict`."""

    def _has_code(self) -> bool:
        is_overridden = hooks.overrides(self.backend.module, ("state_dict", *_LOADERS), _STOCK)
        return is_overridden or _compat.has_state_hooks(self.backend.contents.layers)

    def are_needed(self, record: Record | None) -> bool:
        return "keys" in (record or ()) or self._has_code()

    def save(self) -> tuple[dict[str, Any] | None, Record | None]:
        if not self._has_code():
            return None, {}
        state = self.backend.module.state_dict()
        # An RNN's state dict has a tensor that is given a value only on a GPU.
        state = {key: x for key, x in state.items() if not _is_unset(x)}
        extra, keys = flat_hooks.split_state(state, self.handles(), id)
        return extra or None, {"keys": keys}

    def load(self, saved: SavedState) -> Differences:
        handles = self.handles()
        if saved.is_plain:
            saved = flat_hooks.completed(self, saved)
        elif saved.record is None and saved.shapes.keys() == handles.keys():
            # The data lacks what the layer's saving code adds, so that code supplies it now.
            flat_hooks.assign_left_out(self.backend, saved, handles, ())
            extra, record = self.save()
            saved = saved._replace(extra=(extra or {}) | saved.extra, record=record)
        keys = (saved.record or {}).get("keys")
        state = flat_hooks.joined_state(saved, keys, lambda path: self._tensor(saved, path))
        for key in state.keys() & handles.keys():
            state[key] = _cast(state[key], handles[key])
        assigned = flat_hooks.assign_left_out(self.backend, saved, handles, state)
        # Paddle lets a state dict hold anything else, so only variables can be left over.
        given = list(saved.shapes)
        if keys is not None:
            given = [key for key, path in keys if path is not None and path not in assigned]
        missing, unexpected = self._set_state_dict(state)
        now = self.handles()
        if unexpected is None:  # An override that had nothing to rename has left the rest out.
            unexpected = list(state) if now.keys() <= {*given, *assigned} else []
        unused = set(unexpected).difference(now)
        return Differences(
            [key for key in missing if key in now and key not in assigned],
            [key for key in given if key in unused],
        )

    def _tensor(self, saved: SavedState, path: str) -> paddle.Tensor:
        return self.backend.to_tensor(aligned_copy(saved.read(path)))

    def _set_state_dict(self, state: dict[str, Any]) -> tuple[list[str], list[str] | None]:
        """Return the missing keys, and the unexpected ones if the method tells them.

        Paddle only warns of a tensor that it skips, and an override may return nothing.
        """
        module = self.backend.module
        name = next((x for x in _LOADERS if hooks.overrides(module, (x,), _STOCK)), _LOADERS[0])
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            result = getattr(module, name)(state)
        missing = []
        for warning in caught:
            if (skipped := _SKIPPED.match(str(warning.message))) is None:
                warnings.warn(warning.message, stacklevel=1)
            elif "is not found" in skipped[2]:
                missing.append(skipped[1])
            else:
                raise LoadError(
                    f"Can't load {skipped[1]!r}: {skipped[2]} Build the model with the sizes it "
                    "was trained with."
                )
        return missing, list(result[1]) if isinstance(result, tuple) and len(result) == 2 else None

    def layers(self) -> Iterable[Any]:
        return self.backend.contents.layers

    def keep(self, obj: Any, is_saved: bool) -> Undo | None:
        if not isinstance(obj, paddle.Tensor):
            return None
        is_stopped = obj.stop_gradient
        value = None if is_saved or _is_unset(obj) else aligned_copy(tensors.value_of(obj))

        def undo() -> None:
            if value is not None:
                tensors.assign(obj, value)
            obj.stop_gradient = is_stopped

        return undo


def _is_unset(value: Any) -> bool:
    is_tensor = isinstance(value, paddle.Tensor)
    return is_tensor and not _compat.IS_INITIALIZED.value(value) and 0 not in value.shape


def _cast(value: Any, variable: paddle.Tensor) -> Any:
    """Give floats the variable's type, as Paddle refuses any other."""
    if not isinstance(value, paddle.Tensor) or value.dtype == variable.dtype:
        return value
    found, wanted = tensors.dtype_of(value), tensors.dtype_of(variable)
    return value.astype(variable.dtype) if is_float(found) and is_float(wanted) else value
