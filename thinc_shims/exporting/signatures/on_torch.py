"""The tensors that a torch model reads and writes, and torch's random streams."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import numpy
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from ... import structures
from .attributes import attributes
from .watching import Seen, intercepted


class _Operations(TorchDispatchMode):
    """Tensors are known by their memory, which their views share."""

    supports_higher_order_operators = True

    def __init__(self, known: set[int], named: dict[int, str]) -> None:
        super().__init__()
        self.known, self.named = known, named
        self.written: set[int] = set()
        self.constants: dict[str, torch.Tensor] = {}
        self.lifted = 0

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # Or torch.compile would give up for good on each function that it met here.

    def __torch_dispatch__(self, func: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        for tensor in _tensors((args, kwargs)):
            if id(tensor) in self.named:
                self.constants.setdefault(self.named[id(tensor)], tensor)
            elif _memory(tensor) not in self.known or func is torch.ops.aten.lift_fresh.default:
                self.constants[f"lifted_tensor_{self.lifted}"] = tensor
                self.lifted += 1
            self.known.add(_memory(tensor))
        schema = getattr(func, "_schema", None)
        for index, argument in enumerate(schema.arguments if schema else ()):
            if argument.alias_info is not None and argument.alias_info.is_write:
                value = args[index] if index < len(args) else kwargs.get(argument.name)
                self.written |= set(map(_memory, _tensors(value))) - {0}
        result = func(*args, **kwargs)
        self.known |= set(map(_memory, _tensors(result)))
        return result


def _tensors(obj: Any) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(obj) if isinstance(leaf, torch.Tensor)]


def _memory(tensor: torch.Tensor) -> int:
    """Zero for a tensor that has none of its own."""
    is_dense = tensor.layout is torch.strided and type(tensor) in (torch.Tensor, torch.nn.Parameter)
    return tensor.untyped_storage().data_ptr() if is_dense else 0


def watching(backend: Any, seen: Seen) -> contextlib.AbstractContextManager[None]:
    def call(method: Callable[..., Any], inputs: Any, training: bool) -> Any:
        given = structures.leaves(inputs, backend.is_tensor)
        before = [backend.to_array(tensor.clone()) for tensor in given]
        variables = {id(x): backend.tensor_of(x) for _, x, _ in backend.variables()}
        # What runs of an exported program is a module, with the constants as attributes.
        plain = attributes(backend, getattr(backend, "_plain", backend).module)
        known = {0, *map(_memory, (*given, *variables.values()))}
        with _Operations(known, {id(x): path for path, x in plain.items()}) as done:
            result = method(inputs, training)
        seen.written |= {key for key, x in variables.items() if _memory(x) in done.written}
        seen.written_inputs += [
            (index, before[index]) for index, x in enumerate(given) if _memory(x) in done.written
        ]
        for path, tensor in done.constants.items() if backend.name == "torch" else ():
            seen.constants[path] = backend.to_array(tensor.clone())
            if path in plain and _memory(tensor) in done.written:
                seen.written_constants.add(path)
        return result

    return intercepted(backend, "call", call)


def uncompiled() -> Any:
    """Each size would be compiled, and count towards the limit of the user's own function."""
    return torch.compiler.set_stance("force_eager")


def stream_states() -> dict[str, numpy.ndarray]:
    devices = torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else []
    states = {f"torch.cuda.{index}": state for index, state in enumerate(devices)}
    return {name: x.numpy() for name, x in ({"torch": torch.get_rng_state()} | states).items()}


@contextlib.contextmanager
def streams_kept() -> Iterator[None]:
    devices = range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)
    with torch.random.fork_rng(devices):
        yield
