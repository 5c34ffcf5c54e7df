"""The tensors that a torch model reads and writes, and torch's random streams."""

import contextlib
from collections.abc import Callable
from typing import Any

import numpy
import torch
from torch.utils._pytree import tree_leaves

from ... import structures
from ...shims.pytorch import randomness
from .attributes import attributes
from .torch_trials import Passive, prepare
from .watching import Seen, intercepted

__all__ = ["keep_streams", "prepare", "stream_states", "watching"]


class _Operations(Passive):
    """Tensors are known by their memory, which their views share."""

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


def stream_states() -> dict[str, numpy.ndarray]:
    state = randomness.get_state()
    found = {"torch": state["cpu"]} | {f"torch.cuda.{i}": x for i, x in enumerate(state["gpus"])}
    return {name: numpy.frombuffer(data, "uint8") for name, data in found.items()}


def keep_streams(stack: contextlib.ExitStack) -> None:
    stack.callback(randomness.set_state, randomness.get_state())
