"""Hooks that show the tensors which a torch model reads and writes, for its signature."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from thinc_shims import pytree
from thinc_shims.arrays import Array
from thinc_shims.backend.builtin import Mode
from thinc_shims.backend.contract import Backend
from thinc_shims.signatures.adjustments import adjustments_undone
from thinc_shims.signatures.tracer import (
    ModelTrace,
    Tracer,
    attributes,
    intercepted,
    positional_names,
)

from . import _compat
from ._compat import PassiveMode, uncompiled
from .exported import ExportedBackend
from .runner import Autocasting


class _Operations(PassiveMode):
    """A record of the constants that a pass reads, and of the tensors that it writes.

    Tensors are known by their memory, which their views share.
    """

    def __init__(self, known: set[int], named: dict[int, str]) -> None:
        super().__init__()
        self.known, self.named = known, named
        self.written: set[int] = set()
        self.constants: dict[str, torch.Tensor] = {}
        self.lifted = 0

    def __torch_dispatch__(self, func: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        for tensor in _tensors((args, kwargs)):
            if id(tensor) in self.named:
                self.constants.setdefault(self.named[id(tensor)], tensor)
            elif _memory(tensor) not in self.known or func is torch.ops.aten.lift_fresh.default:
                self.constants[f"lifted_tensor_{self.lifted}"] = tensor
                self.lifted += 1
            self.known.add(_memory(tensor))
        schema = _compat.schema_of(func)
        for index, argument in enumerate(schema.arguments if schema else ()):
            if argument.alias_info is not None and argument.alias_info.is_write:
                value = args[index] if index < len(args) else kwargs.get(argument.name)
                self.written |= set(map(_memory, _tensors(value))) - {0}
        result = func(*args, **kwargs)
        self.known |= set(map(_memory, _tensors(result)))
        return result


def _tensors(obj: Any) -> list[torch.Tensor]:
    return [leaf for leaf in _compat.tree_leaves(obj) if isinstance(leaf, torch.Tensor)]


def _memory(tensor: torch.Tensor) -> int:
    """Return the address of a tensor's memory, or zero if it has none of its own."""
    is_dense = tensor.layout is torch.strided and type(tensor) in (torch.Tensor, torch.nn.Parameter)
    return tensor.untyped_storage().data_ptr() if is_dense else 0


class TorchTracer(Tracer):
    sublayer_tables: Mapping[str, str] = {_compat.SUBLAYER_TABLE: ""}
    bookkeeping = _compat.BOOKKEEPING

    def constants(self, backend: Backend) -> dict[str, Array]:
        return {}

    def argument_names(self, backend: Backend) -> list[str]:
        module = uncompiled(backend.module)
        return positional_names(getattr(module, "forward", module))

    def children(self, layer: Any) -> Iterator[tuple[str, Any]]:
        if (plain := uncompiled(layer)) is not layer:  # `torch.compile` adds no step to paths.
            return iter([("", plain)])
        return super().children(layer)

    def prepare(self, backend: Any, stack: contextlib.ExitStack) -> None:
        super().prepare(backend, stack)
        module = backend.module
        layers = list(module.modules()) if isinstance(module, torch.nn.Module) else []
        stack.enter_context(adjustments_undone(backend, layers))
        # Each size would be compiled, and count towards the limit of the user's own module. Others
        # keep the compiler, which torch.cond needs for its gradient.
        if any(map(_compat.is_compiled, layers)):
            stack.enter_context(torch.compiler.set_stance("force_eager"))

    def hooks(self, backend: Any, trace: ModelTrace) -> contextlib.AbstractContextManager[None]:
        def call(method: Callable[..., Any], inputs: Any, mode: Mode) -> Any:
            given = pytree.leaves(inputs, backend.is_tensor)
            before = [backend.to_array(tensor.clone()) for tensor in given]
            variables = {id(x): backend.tensor_of(x) for _, x, _ in backend.variables()}
            # What runs of an exported program is a module, with the constants as attributes.
            runs = backend.unlifted() if isinstance(backend, ExportedBackend) else backend
            plain = attributes(backend, runs.module)
            known = {0, *map(_memory, (*given, *variables.values()))}
            with _Operations(known, {id(x): path for path, x in plain.items()}) as done:
                result = method(inputs, mode)
            trace.written |= {key for key, x in variables.items() if _memory(x) in done.written}
            trace.written_inputs += [
                (index, before[index])
                for index, x in enumerate(given)
                if _memory(x) in done.written
            ]
            for path, tensor in done.constants.items() if isinstance(backend, Autocasting) else ():
                trace.constants[path] = backend.to_array(tensor.clone())
                if path in plain and _memory(tensor) in done.written:
                    trace.written_constants.add(path)
            return result

        return intercepted(backend, "call", call)


TRACER = TorchTracer()
