"""The backend for a `torch.export` program, or the module that its `module()` gives."""

import copy
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy
import torch
from thinc.types import ArgsKwargs
from torch.export import ExportedProgram
from torch.fx import GraphModule, Node

from thinc_shims.backend.builtin import Mode
from thinc_shims.backend.contract import Variable
from thinc_shims.backend.masks import DeclaredInput
from thinc_shims.errors import ShimError

from . import _compat, masks
from .backend import TorchBackend
from .pickling import declared_dtype, declared_shape, pack, unpack
from .runner import Autocasting, torch_device


class ExportedBackend(Autocasting):
    """The backend for a program, whose device, modes and dropout rates are built in."""

    name = "torch"
    has_chosen_device = True
    passes_masks = True

    def __init__(self, module: Any, device: Any = None) -> None:
        super().__init__(module)
        first = next(module.parameters(), None)
        self.device = torch.device("cpu") if first is None else first.device
        if device is not None:
            wanted = torch.device(device)
            self._require(torch_device(wanted.index or 0) if wanted.type == "cuda" else wanted)
        self._unlift()
        graph = self._plain.module.graph
        self._shapes = [(x.name, declared_shape(x)) for x in graph.find_nodes(op="placeholder")]
        self._declared = [
            DeclaredInput(x.name, declared_dtype(x), declared_shape(x) or ())
            for x in graph.find_nodes(op="placeholder")
        ]
        self._inference = inference_forward(self._plain.module)

    @classmethod
    def accepts(cls, module: Any) -> bool:
        return isinstance(module, ExportedProgram) or _compat.is_program_module(module)

    def _state(self) -> dict[str, torch.Tensor]:
        return self.module.state_dict if isinstance(self.module, ExportedProgram) else {}

    def _unlift(self) -> None:
        """Make the module that runs, which shares its tensors with the user's program."""
        is_program = isinstance(self.module, ExportedProgram)
        self._plain = TorchBackend(
            self.module.module() if is_program else self.module, device=self.device
        )
        self._unlifted = list(map(id, self._state().values()))
        # Loading gives each name of a tied weight its own parameter, on the same memory.
        used = {x.target for x in self._plain.module.graph.find_nodes(op="get_attr") if x.users}
        tied: dict[tuple, torch.Tensor] = {}
        for path, tensor, _ in sorted(self._plain.variables(), key=lambda x: x[0] not in used):
            if tensor.layout is torch.strided and tensor.numel():
                key = (tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype, type(tensor))
                if tied.setdefault(key, tensor) is not tensor:
                    self.tie(path, tied[key])

    def variables(self) -> Sequence[Variable]:
        return self.unlifted().variables()

    def unlifted(self) -> TorchBackend:
        """Return the backend of the module that runs, made anew if the program's state changed."""
        if list(map(id, self._state().values())) != self._unlifted:
            self._unlift()
        return self._plain

    def tie(self, path: str, handle: torch.Tensor) -> bool:
        if path in self._state():
            self._state()[path] = handle
            self._unlifted = list(map(id, self._state().values()))
        return self._plain.tie(path, handle)

    def input_dtype(self, dtype: numpy.dtype) -> numpy.dtype:
        return self._plain.input_dtype(dtype)

    def call(self, inputs: ArgsKwargs, mode: Mode) -> tuple[Any, None]:
        module, self.is_checked = self.unlifted().module, False
        if mode.masked:
            inputs = masks.for_program(module, self._declared, inputs)
        self._check(module, tuple(inputs.args), inputs.kwargs)
        with self.autocast():
            if self._inference is None:
                return module(*inputs.args, **inputs.kwargs), None
            if not mode.training:
                return self._inference(module, *inputs.args, **inputs.kwargs), None
            # A decomposed BatchNorm overwrites statistics that its backward saves but doesn't read.
            statistics = [x for path, x in module.named_buffers() if path.endswith(STATISTICS)]
            with _compat.preserved_versions(statistics):
                return module(*inputs.args, **inputs.kwargs), None

    def _check(self, module: Any, args: tuple, kwargs: dict[str, Any]) -> None:
        """Check the inputs' shapes, as the program's own guards let more axes through."""
        if len(_compat.tree_leaves((args, kwargs))) != len(self._shapes):
            names = ", ".join(name for name, _ in self._shapes)
            raise ShimError(f"The program takes {names}. Pass these as they were at export.")
        given = _compat.program_inputs(module, args, kwargs)
        for (name, shape), value in zip(self._shapes, given, strict=True):
            found = tuple(getattr(value, "shape", ()))
            if shape is not None and (
                len(shape) != len(found)
                or any(size not in (None, n) for size, n in zip(shape, found, strict=True))
            ):
                raise ShimError(
                    f"The input {name!r} has shape {found}, but the program was exported for "
                    f"{shape}. Pass that, or export it with each varying axis in dynamic_shapes."
                )

    def set_dropout(self, rate: float) -> None:
        raise ShimError("An exported program has its dropout rates built in. Remove `dropout`.")

    def to_device(self, gpu_id: int | None) -> None:
        self._require(torch_device(gpu_id))

    def _require(self, device: torch.device) -> None:
        if device != self.device:
            raise ShimError(
                f"The program has the device {self.device} built in. Move it to {device} with "
                "torch.export.passes.move_to_device_pass before wrapping it."
            )

    def __getstate__(self) -> dict[str, Any]:
        return {"packed": pack(self.module), "mixed_precision": self.mixed_precision}

    def __setstate__(self, state: dict[str, Any]) -> None:
        type(self).__init__(self, unpack(*state["packed"]))
        self.mixed_precision = state["mixed_precision"]


STATISTICS = ("running_mean", "running_var")

# ATen's operators are told their mode by these arguments, which have these values in inference.
_INFERENCE = {"train": False, "training": False, "use_input_stats": False, "dropout_p": 0.0}


def inference_forward(module: GraphModule) -> Callable[..., Any] | None:
    """Make a `forward` with dropout and normalisation in inference mode, if one is needed."""
    graph, changed = copy.deepcopy(module.graph), False
    for node in list(graph.nodes):
        for key, value in _switches(node).items():
            (node.update_arg if isinstance(key, int) else node.update_kwarg)(key, value)
            changed = True
        # A functional BatchNorm hands back its statistics, unchanged now, to be copied in.
        if (_written(node) or "").endswith("num_batches_tracked") and not node.users:
            graph.erase_node(node)
            changed = True
    inner = [x.graph for x in module.modules() if isinstance(x, GraphModule) and x is not module]
    left = {str(x.target) for each in (graph, *inner) for x in each.nodes if _is_training(x)}
    if left:
        warnings.warn(
            f"The program runs {', '.join(sorted(left))}, so predict will be random or change its "
            "state too. If that is its training mode, call eval() on the model and export again.",
            stacklevel=2,
        )
    return type(GraphModule(module, graph)).forward if changed else None


def _arguments(node: Node) -> dict[str, tuple[int | str, Any]]:
    """Map the name of each argument of an operator to its position or keyword, and its value."""
    schema = _compat.schema_of(node.target)
    return {
        each.name: (index, node.args[index])
        if index < len(node.args)
        else (each.name, node.kwargs.get(each.name))
        for index, each in enumerate(schema.arguments if schema else ())
    }


def _switches(node: Node) -> dict[Any, Any]:
    """Return the arguments to change for inference, by position or keyword."""
    given = _arguments(node)
    if "momentum" in given and given.get("running_mean", (0, None))[1] is None:
        return {}  # Without running statistics, it uses those of the batch in either mode.
    return {given[x][0]: value for x, value in _INFERENCE.items() if x in given and given[x][1]}


def _written(node: Node) -> str | None:
    """Return the name of any buffer that the node changes in place."""
    schema = _compat.schema_of(node.target)
    first = node.args[0] if schema and schema.is_mutable and node.args else None
    return str(first.target) if isinstance(first, Node) and first.op == "get_attr" else None


def _is_training(node: Node) -> bool:
    if _INFERENCE.keys() & _arguments(node).keys():
        return bool(_switches(node))
    if written := _written(node):
        source = node.args[-1]
        origins = source.all_input_nodes if isinstance(source, Node) else []
        is_switched = any("training" in _arguments(origin) for origin in origins)
        return not (is_switched and written.endswith(STATISTICS))
    return torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())
