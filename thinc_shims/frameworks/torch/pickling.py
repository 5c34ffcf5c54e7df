"""Copying and pickling what torch's own pickle breaks or refuses: programs, closures and more."""

import inspect
import io
import pickle
import sys
import types
import warnings
from typing import Any

import cloudpickle
import torch
from torch.export import ExportedProgram
from torch.fx import Graph, GraphModule, Node
from torch.fx.node import map_aggregate, map_arg
from torch.nn.utils.parametrize import is_parametrized

from thinc_shims.backend.pickling import PickleRules

from . import _compat

_SHAPE = "thinc_shims_shape"
_DTYPE = "thinc_shims_dtype"


class ParametrizedRules(PickleRules):
    """The rules for a module that `needs_rules`."""

    outside = (torch.Tensor,)

    def reduce(self, obj: Any) -> Any:
        if _is_local(obj) and obj.__module__ != "__main__" and obj.__module__ in sys.modules:
            # cloudpickle would copy the globals that it names, and some can't or mustn't be.
            cells = [cell.cell_contents for cell in obj.__closure__ or ()]
            home = sys.modules[obj.__module__]
            if obj.__globals__ is vars(home) and not any(each is obj for each in cells):
                return _function, (obj.__code__, home, obj.__defaults__, obj.__kwdefaults__, cells)
        if not isinstance(obj, torch.nn.Module) or not is_parametrized(obj):
            return None
        base: Any = type(obj).__base__
        names = list(obj.get_submodule("parametrizations").named_children())
        return _parametrized, (base, [name for name, _ in names]), base.__getstate__(obj)


def needs_rules(layer: torch.nn.Module) -> bool:
    """Tell whether pickle refuses a layer.

    A parametrization gives it a class of its own, and transformers adds local functions as hooks.
    """
    held = [x.values() if isinstance(x, dict) else [x] for x in vars(layer).values()]
    return is_parametrized(layer) or any(_is_local(each) for items in held for each in items)


def _is_local(obj: Any) -> bool:
    return isinstance(obj, types.FunctionType) and "<" in obj.__qualname__


def _function(code: Any, home: Any, defaults: Any, keywords: Any, cells: list[Any]) -> Any:
    closure = tuple(map(types.CellType, cells))
    function = types.FunctionType(code, vars(home), None, defaults, closure)
    function.__kwdefaults__ = keywords
    return function


def _parametrized(cls: Any, names: list[str]) -> torch.nn.Module:
    module = cls.__new__(cls)
    _compat.make_parametrized(module, names)
    return module


def declared_shape(placeholder: Node) -> tuple[int | None, ...] | None:
    """Return an input's shape with None for each dynamic axis, or None if it is no tensor."""
    value = placeholder.meta.get("val")
    if not isinstance(value, torch.Tensor):
        return placeholder.meta.get(_SHAPE)
    return tuple([size if isinstance(size, int) else None for size in value.shape])


def declared_dtype(placeholder: Node) -> torch.dtype | None:
    value = placeholder.meta.get("val")
    return value.dtype if isinstance(value, torch.Tensor) else placeholder.meta.get(_DTYPE)


def pack(program: Any) -> tuple[bytes, list[torch.Tensor]]:
    """Pickle a program, and return its tensors apart.

    Whatever shares a tensor with the program then still does in the copy.
    """
    stream = io.BytesIO()
    pickler = _Pickler(stream)
    pickler.tensors = []
    pickler.dump(program)
    return stream.getvalue(), pickler.tensors


def unpack(data: bytes, tensors: list[torch.Tensor]) -> Any:
    """Rebuild a program from what `pack` gave."""

    class Unpickler(pickle.Unpickler):
        def persistent_load(self, index: int) -> torch.Tensor:
            return tensors[index]

    with warnings.catch_warnings():  # torch's own programs hold objects of this deprecated class.
        warnings.filterwarnings("ignore", ".*LeafSpec", FutureWarning)
        return Unpickler(io.BytesIO(data)).load()


class _Pickler(cloudpickle.Pickler):
    tensors: list[torch.Tensor]

    def persistent_id(self, obj: Any) -> int | None:
        if not isinstance(obj, torch.Tensor):
            return None
        self.tensors.append(obj)
        return len(self.tensors) - 1

    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, ExportedProgram):
            stream = io.BytesIO()
            torch.export.save(obj, stream)
            own = _held_attributes(obj) | _compat.program_tensors(obj)
            return _program, (stream.getvalue(), own)
        if isinstance(obj, GraphModule):
            # Each instance has a class of its own, made by the class that it was asked for.
            return _module, (
                type(obj).__base__,
                _held_attributes(obj),
                _nodes(obj.graph),
                _compat.codegen_of(obj.graph),
            )
        if name := _compat.operator_name(obj):
            return _operator, (name,)
        if _compat.is_guards_module(obj):
            # Dynamo's wrapper is left out, because it holds Dynamo's whole configuration.
            check = inspect.getclosurevars(obj.forward).nonlocals.get("func", obj.forward)
            return type(obj), (), {"forward": check}
        return super().reducer_override(obj)


def _held_attributes(obj: Any) -> dict[str, Any]:
    return {
        key: value
        for key, value in vars(obj).items()
        if key in _compat.CONTAINERS
        or key.startswith("_thinc_shims")
        or isinstance(value, torch.Tensor)
    }


class _Result:
    """A placeholder for a node among the arguments of another."""

    def __init__(self, node: Node) -> None:
        self.name = node.name


def _nodes(graph: Graph) -> list[tuple]:
    return [
        (
            x.op,
            x.target,
            map_arg((x.args, x.kwargs), _Result),
            x.name,
            declared_shape(x),
            declared_dtype(x),
        )
        for x in graph.nodes
    ]


def _program(data: bytes, own: dict[str, Any]) -> ExportedProgram:
    program = torch.export.load(io.BytesIO(data))
    vars(program).update(own)
    return program


def _module(cls: Any, own: dict[str, Any], nodes: list[tuple], codegen: Any) -> GraphModule:
    graph = Graph()
    made: dict[str, Node] = {}
    graph.set_codegen(codegen)
    for op, target, arguments, name, *declared in nodes:
        args, kwargs = map_aggregate(
            arguments, lambda x: made[x.name] if isinstance(x, _Result) else x
        )
        made[name] = graph.create_node(op, target, args, kwargs, name)
        # Earlier releases stored only the shape.
        made[name].meta.update(zip((_SHAPE, _DTYPE), declared, strict=False))
    module = cls.__new__(cls)
    GraphModule.__init__(module, torch.nn.Module(), Graph())
    vars(module).update(own)
    module.graph = graph
    return module


def _operator(name: str) -> Any:
    found = torch.ops
    for part in name.split("."):
        found = getattr(found, part)
    return found
