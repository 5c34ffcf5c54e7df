"""JAX's arrays and pytrees, such as optax's states, and Flax's objects in a checkpoint."""

import dataclasses
import functools
import sys
from collections.abc import Callable, Iterable, Iterator, MutableMapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy

from thinc_shims.checkpoint.framework_objects import Holder, guests, held
from thinc_shims.checkpoint.plain import is_plain_data
from thinc_shims.checkpoint.plan import Child, Part, RestorePlan, check_shape, refusal
from thinc_shims.checkpoint.records import Record, Writer
from thinc_shims.checkpoint.tensors import FrameworkSavers, SavedTensor, decode, encode, made
from thinc_shims.errors import UNCHANGED, LoadError, ShimError, listed
from thinc_shims.hosting.host import Host

from .tensors import is_key, to_array


def _classes(treedef: Any) -> Iterator[type]:
    """Yield the classes of a tree's nodes, without Python's own containers."""
    if (node := treedef.node_data()) is not None and node[0].__module__ != "builtins":
        yield node[0]
    for child in treedef.children():
        yield from _classes(child)


def _names(treedef: Any) -> list[str]:
    return [cls.__name__ for cls in _classes(treedef)]


class _PyTree(Holder):
    """A tree whose leaves are saved. Its classes and static fields are those of the script."""

    type = "pytree"

    def __init__(
        self,
        obj: Any,
        path: str,
        tree: Any,
        assign: Callable[[Any], object],
        children: Iterable[Child] = (),
    ) -> None:
        super().__init__(obj, path, children)
        leaves, self._treedef = jax.tree.flatten_with_path(tree)
        self._leaves = {jax.tree_util.keystr(keys): leaf for keys, leaf in leaves}
        self._assign = assign

    def own_names(self) -> list[str]:
        return [self.path]

    def save(self, writer: Writer) -> Record:
        return {"nodes": _names(self._treedef), "leaves": encode(writer, self.path, self._leaves)}

    def check(self, record: Record, source: str, plan: RestorePlan) -> None:
        saved, own = decode(plan.saved, self.path, record["leaves"]), self._leaves
        if (nodes := record["nodes"]) != (own_nodes := _names(self._treedef)):
            raise refusal(
                self.path,
                f"it was saved with the nodes {listed(nodes)}, but here it has "
                f"{listed(own_nodes)}. Make it with the same optimizer and model",
            )
        if different := [key for key in saved | own if key not in saved or key not in own]:
            raise refusal(
                self.path,
                f"either the file or the tree here lacks {listed(different)}. Make it with the "
                "same optimizer and model",
            )
        for key, leaf in own.items():
            array = saved[key].array if isinstance(saved[key], SavedTensor) else saved[key]
            shape = _array(leaf).shape if isinstance(leaf, jax.Array) else numpy.shape(leaf)
            check_shape(f"{self.path}{key}", numpy.shape(array), shape)
        tree = self._treedef.unflatten([made(saved[key], leaf) for key, leaf in own.items()])
        plan.change(self._assign, tree)
        plan.matched.append(self.path)


class _ImmutableTree(_PyTree):
    def has_identity(self) -> bool:
        return False


def _array(tensor: jax.Array) -> Any:
    """Return what has the shape of a tensor's saved array, even if the tensor was donated."""
    return jax.eval_shape(jax.random.key_data, tensor) if is_key(tensor) else tensor


def _is_value(obj: Any) -> bool:
    """Tell whether an object is a pytree of JAX's that has to be replaced as a whole."""
    is_record = dataclasses.is_dataclass(obj) and not isinstance(obj, type)
    is_frozen = is_record and obj.__dataclass_params__.frozen
    if not is_frozen and (is_record or isinstance(obj, MutableMapping | list)):
        return False  # Its items are restored in place.
    try:
        leaves, treedef = jax.tree.flatten(obj)
    except (ValueError, TypeError, RecursionError):  # Its keys have no order, or it holds itself.
        return False
    others = [leaf for leaf in leaves if not isinstance(leaf, jax.Array)]
    if treedef.node_data() is None or not all(map(is_plain_data, others)):
        return False
    packages = {cls.__module__.partition(".")[0] for cls in _classes(treedef)}
    return len(others) < len(leaves) or not packages.isdisjoint(("optax", "flax"))


def _nnx_part(obj: Any, path: str) -> Part | None:
    if (nnx := sys.modules.get("flax.nnx")) is None:
        return None
    if isinstance(obj, nnx.Variable):
        return _PyTree(obj, path, obj, obj.update_from_state)
    if not isinstance(obj, nnx.Object):
        return None
    nodes = [node for _, node in nnx.iter_graph(obj) if isinstance(node, nnx.Object)]
    children = guests(host for node in nodes for host in held(node, Host))
    return _PyTree(obj, path, nnx.state(obj), functools.partial(nnx.update, obj), children)


class JaxSavers(FrameworkSavers):
    def part(self, child: Child, path: str) -> Part | None:
        obj = child.obj
        if isinstance(obj, Host) and type(obj).__module__.startswith(f"{__package__}."):
            return Holder(obj, path, guests([obj]))
        if (part := _nnx_part(obj, path)) is not None:
            return part
        if child.assign is not None and _is_value(obj):
            return _ImmutableTree(obj, path, obj, child.assign)
        return None

    def settle(self) -> None:
        jax.effects_barrier()

    def is_tensor(self, obj: Any) -> bool:
        return isinstance(obj, jax.Array)

    def shape(self, tensor: jax.Array) -> tuple[int, ...]:
        return _array(tensor).shape

    def to_array(self, tensor: jax.Array) -> Any:
        if tensor.is_deleted():
            raise ShimError(
                "Can't save a JAX array that was donated. Assign the current params and "
                "optimizer state to the Checkpoint before each save."
            )
        return to_array(tensor)

    def traits(self, tensor: jax.Array) -> Record:
        if is_key(tensor):
            return {"key": str(jax.random.key_impl(tensor))}
        return {"weak_type": True} if tensor.weak_type else {}

    def to_tensor(self, array: numpy.ndarray, traits: Record, like: Any) -> jax.Array:
        if jax.dtypes.canonicalize_dtype(array.dtype) != array.dtype:
            raise LoadError(
                f"The checkpoint has a JAX array of {array.dtype}, which JAX would narrow. Set "
                f"jax_enable_x64, as the run that saved it did. {UNCHANGED}"
            )
        tensor = jnp.asarray(array)
        if "key" in traits:
            tensor = jax.random.wrap_key_data(tensor, impl=traits["key"])
        elif traits.get("weak_type"):  # It takes the type of the other operand, as a number does.
            tensor = jnp.full(array.shape, array.dtype.type(0).item()).at[...].set(tensor)
        is_placed = like is not None and not like.is_deleted() and like.committed
        return jax.device_put(tensor, like.sharding) if is_placed else tensor


SAVERS = JaxSavers()
