"""A Thinc layer's own state: its parameters, gradients, dimensions and attributes."""

import contextlib
from collections.abc import Iterator
from typing import Any

from thinc.model import Model, deserialize_attr, serialize_attr
from thinc.util import is_xp_array

from thinc_shims import _thinc
from thinc_shims.arrays import Array, is_equal, module_of, on
from thinc_shims.shims.base_weights import check_base
from thinc_shims.shims.shim import FrameworkShim
from thinc_shims.tree import NativeWeight, is_built

from .deferred_restore import keep_through_initialize
from .foreign_shims import foreign_part
from .plain import filled, is_plain_data
from .plan import Action, Child, Part, RestorePlan, Target, check_shape, refusal
from .records import Record, Writer, label
from .settings import freezing_note, settings_notes, settings_record
from .shims import WrappedShim

MAX_DIM = 2**31

_DEFAULT_HOOKS = serialize_attr.dispatch(object), deserialize_attr.dispatch(object)


class Layer(Part):
    type = "layer"
    obj: Model

    def children(self) -> Iterator[Child]:
        node = self.obj
        for index, shim in enumerate(node.shims):
            path = f"{self.path}/shim{index}"
            prefix = path if index else self.path  # This gives the paths of `parameters`.
            if isinstance(shim, FrameworkShim):
                part: Part = WrappedShim(shim, path, prefix, node)
            else:
                part = foreign_part(shim, path, prefix)
            yield Child(f"shim{index}", part)
        yield from (Child(str(index), layer) for index, layer in enumerate(node.layers))

    def own_names(self) -> list[str]:
        return [f"{self.path}/{name}" for name in self.obj.param_names]

    def save(self, writer: Writer) -> Record:
        node, path = self.obj, self.path
        params: dict[str, str] = {}
        gradients: dict[str, str | None] = {}
        for name in filter(node.has_param, node.param_names):
            store = writer.leave_out if (node.id, name) in writer.base else writer.tensor
            params[name] = store(f"{path}/{label(name)}", node.get_param(name))
            writer.weights[node.id, name].append(params[name])
            # Thinc leaves zeros after a step, and steps on them, so they differ from no gradient.
            gradient: Array = node.maybe_get_grad(name)
            if gradient is not None:
                where = f"{params[name]}#gradient"
                gradients[name] = writer.tensor(where, gradient) if gradient.any() else None
        dims = {name: int(node.get_dim(name)) for name in node.dim_names if node.has_dim(name)}
        serialized = self._serialized_attrs()
        attrs = {
            name: item
            for name, item in node.attrs.items()
            if name not in serialized and is_plain_data(item)
        }
        return {
            "name": node.name,
            "dims": dims,
            "params": params,
            "unset": [name for name in node.param_names if name not in params],
            "gradients": gradients,
            "attrs": writer.value(f"{path}#attrs", [attrs, serialized]),
            **self._finetuning(writer, list(params)),
        }

    def _finetuning(self, writer: Writer, names: list[str]) -> Record:
        """Record the settings, and which weights are no longer those of the base."""
        weights = [NativeWeight(name, self.obj, name) for name in names]
        record = settings_record(weights[0].settings, names, with_frozen=True) if weights else {}
        if (record or writer.omits_base) and (
            changed := [x.name for x in weights if x.is_changed()]
        ):
            record["changed"] = changed
        return record

    def _serialized_attrs(self) -> dict[str, bytes]:
        """Serialize the attributes whose type has a hook, even where it is plain data too."""
        node, serialized = self.obj, {}
        for name, item in node.attrs.items():
            hooks = serialize_attr.dispatch(type(item)), deserialize_attr.dispatch(type(item))
            if hooks != _DEFAULT_HOOKS:
                with contextlib.suppress(TypeError):  # Thinc takes that for "leave it out".
                    serialized[name] = serialize_attr(item, item, name, node)
        return serialized

    def check(self, record: Record, source: str, plan: RestorePlan) -> None:
        node, saved = self.obj, plan.saved
        # One that is unset on both sides waits for `initialize`, or is never used.
        own = [x for x in node.param_names if node.has_param(x) or x not in record["unset"]]
        names = plan.compare(self.path, own, record["params"])
        for name in names:
            if (stored := record["params"][name]) in saved.left_out:
                check_base(f"{self.path}/{name}", node.maybe_get_param(name), saved.digest(stored))
        if plan.strict:
            self._note_settings(record.get("settings", {}), names, plan)
        for name in filter(node.has_param, names):
            shape = saved.info(record["params"][name]).shape
            check_shape(f"{self.path}/{name}", shape, node.get_param(name).shape)
        for name, size in record["dims"].items():
            if type(size) is not int or abs(size) > MAX_DIM:
                raise refusal(
                    self.path, f"{name} is saved as {size!r}, but can be {MAX_DIM:,} at most"
                )
            if names and node.has_dim(name) and node.get_dim(name) != size:
                raise refusal(
                    self.path,
                    f"{name} was saved as {size}, but here it is {node.get_dim(name)}. "
                    "Build the model with the sizes it was saved with",
                )
        for name in names:
            stored, gradient = record["params"][name], record["gradients"].get(name, False)
            gradient = saved.read(gradient) if gradient else gradient
            if is_xp_array(gradient):
                check_shape(f"{stored}#gradient", gradient.shape, saved.info(stored).shape)
            target = plan.target(stored, f"{self.path}/{name}", node.maybe_get_param(name))
            array = None if stored in saved.left_out else saved.read(stored)
            if name in record.get("changed", ()) or not self._has_value(name, array):
                plan.change(NativeWeight(name, node, name).mark_changed)
            plan.change(self._set, name, array, gradient, target)

        def set_dims() -> None:
            # After a partial restore, the layers around those that were left out may be wider.
            if names or not (plan.missing or plan.unused):
                for name, size in record["dims"].items():
                    if node.has_dim(name) is None:
                        node.set_dim(name, size)

        plan.change(set_dims)
        if names or record["name"] == node.name:
            attrs, serialized = saved.value(record["attrs"])
            self._check_attrs(attrs, serialized, set_dims, plan)
        if not is_built(node):
            plan.change(keep_through_initialize, node)

    def _has_value(self, name: str, array: Array | None) -> bool:
        own = self.obj.maybe_get_param(name)
        if array is None or own is None:
            return array is None
        return own.dtype == array.dtype and is_equal(own, on(module_of(own), array))

    def _note_settings(self, saved: Record, names: list[str], plan: RestorePlan) -> None:
        weights = [NativeWeight(f"{self.path}/{name}", self.obj, name) for name in names]
        frozen = saved.get("frozen", ())
        notes = [freezing_note(x.path, x.name in frozen, x.kind == "frozen") for x in weights]
        plan.notes += next(filter(None, notes), [])
        if weights:
            plan.notes += settings_notes(
                self.path, saved, weights[0].settings, {x: x for x in names}
            )

    def _check_attrs(
        self,
        attrs: dict[str, Any],
        serialized: dict[str, bytes],
        set_dims: Action,
        plan: RestorePlan,
    ) -> None:
        node = self.obj
        # Only a layer that has a rate takes over the dropout of the model that it wraps.
        attrs = {
            name: item
            for name, item in attrs.items()
            if is_plain_data(node.attrs.get(name))
            and (name != "dropout_rate" or name in node.attrs)
        }

        def set_attrs() -> None:
            for name, item in attrs.items():
                self._set_attr(name, item)

        if not serialized:
            plan.change(set_attrs)
            return
        own, old = dict(node.attrs), self._serialized_attrs()
        unset = [name for name in node.dim_names if node.has_dim(name) is None]

        def assign(hooked: dict[str, bytes]) -> None:
            if hooked is serialized:
                # A hook is given the layer, which in `from_bytes` has these by then.
                set_dims()
                set_attrs()
                for name, data in hooked.items():
                    node.attrs[name] = deserialize_attr(node.attrs.get(name), data, name, node)
                return
            node.attrs.clear()
            node.attrs.update(own)
            for name in old.keys() & serialized.keys():
                deserialize_attr(own[name], old[name], name, node)  # It may work in place.
            for name in unset:
                _thinc.unset_dim(node, name)

        plan.attempt(f"{self.path}/{', '.join(serialized)}", assign, serialized, old)

    def _set_attr(self, name: str, item: Any) -> None:
        # It isn't changed in place: layers share attributes with each other and their defaults.
        attrs = self.obj.attrs
        own: Any = attrs.get(name)
        is_container = isinstance(own, dict | list | set) and isinstance(item, dict | list | set)
        if is_container and type(own) is not type(item):
            item = filled(own.copy(), item)  # This keeps a subclass, such as a defaultdict.
        elif is_xp_array(own) and is_xp_array(item):
            item = on(module_of(own), item)
        attrs[name] = item

    def _set(self, name: str, array: Array | None, gradient: Any, target: Target) -> None:
        """Set a parameter, unless `array` is None, and its gradient.

        `gradient` is an array, None for zeros, or False where there was none.
        """
        node = self.obj
        own = node.maybe_get_param(name)
        xp = node.ops.xp if own is None else module_of(own)
        value = own
        if array is not None:
            node.set_param(name, value := filled(own, on(xp, array)))
        if gradient is False:
            NativeWeight(name, node, name).set_gradient(None)
        else:
            node.set_grad(name, xp.zeros_like(value) if gradient is None else on(xp, gradient))
        target.found((node.id, name), xp)
