"""The part of a backend that runs on TensorFlow: as graphs where it can, else eagerly."""

import contextlib
import functools
from abc import abstractmethod
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from typing import Any

import numpy
import tensorflow as tf
from thinc.types import ArgsKwargs

from thinc_shims import devices, pytree
from thinc_shims.arrays import FLOAT32, Array, aligned_copy, check_integers
from thinc_shims.backend.builtin import BuiltinBackend, Mode, VjpFunction
from thinc_shims.backend.contract import Gradients
from thinc_shims.backend.effects import is_state, undone
from thinc_shims.backend.exchange import Exchange
from thinc_shims.backend.tensors import forms_of
from thinc_shims.backend.trace_cache import BoundedCache, EagerWarning, structure_key
from thinc_shims.errors import no_such_gpu
from thinc_shims.framework import passes_through
from thinc_shims.row_gradient import RowGradient

from . import _compat, executing, graphs, open_axes, tensors
from .exchange import PackedVariables, can_pack

# After this many graphs for one kind of input, further shapes run eagerly.
MAX_TRACES = 8


class OnTensorFlow(BuiltinBackend):
    """The base of the backends whose models compute with TensorFlow."""

    options = ("jit_compile",)
    outputs_with_inputs = False
    takes_strings = True
    is_exact_on_trial = True
    jit_compile = False
    chosen_device: str | None = None
    _sparse: frozenset[int] = frozenset()
    _listed: tuple[Any, Hashable] = (None, ())  # The last list of variables, and its key.

    def __init__(self, module: Any) -> None:
        super().__init__(module)
        self._notice = EagerWarning()
        self.forget_graphs()

    @abstractmethod
    def call(self, inputs: ArgsKwargs, mode: Mode) -> tuple[Any, tf.Tensor | None]:
        """Return the outputs, and any loss that the model adds itself."""

    def variable_of(self, handle: Any) -> tf.Variable:
        """Return the `tf.Variable` that holds a handle's value."""
        return handle

    def settings(self) -> Hashable:
        """Return the Python state that a traced graph has built in."""
        return None

    def check_inputs(self, inputs: ArgsKwargs, mode: Mode) -> None:
        """Refuse values that the model would corrupt."""

    def has_own_code(self) -> bool:
        """Tell whether tracing runs Python code that the user wrote."""
        return True

    def fixed_axes(self, inputs: ArgsKwargs, mode: Mode) -> dict[int, Any]:
        """Return the shapes that the model declares for these tensors, by their ids."""
        return {}

    is_tensor = staticmethod(graphs.is_tensor)
    to_tensor = staticmethod(tensors.to_tensor)
    to_array = staticmethod(tensors.to_array)

    def copy_in(self, array: numpy.ndarray) -> tf.Tensor:
        return tensors.adopted(aligned_copy(array, FLOAT32)) if array.size else tf.constant(array)

    def read(self, handle: Any) -> Array:
        return tensors.to_array(_value(self.variable_of(handle)))

    def write(self, handle: Any, array: Array) -> None:
        _assign([self.variable_of(handle)], [array])

    def read_all(self, handles: Sequence[Any]) -> list[Array]:
        variables = list(map(self.variable_of, handles))
        if devices.HAS_CUPY and self.gpu_id is not None:
            return tensors.copied_arrays(list(map(_value, variables)))
        is_plain = variables and all(each.dtype is tf.float32 for each in variables)
        if not (is_plain and executing.has_one_device()):
            return super().read_all(handles)
        values = _compat.read_variables([each.handle for each in variables])
        return list(map(tensors.to_array, values))

    def write_all(self, handles: Sequence[Any], arrays: Sequence[Array]) -> None:
        variables = list(map(self.variable_of, handles))
        is_plain = len(variables) > 1 and all(each.dtype is tf.float32 for each in variables)
        if not (
            is_plain and all(x.dtype is FLOAT32 for x in arrays) and executing.has_one_device()
        ):
            return _assign(variables, arrays)
        targets = [each.handle for each in variables]
        executing.assigner(len(handles))([*targets, *map(tensors.to_tensor, arrays)])

    def exchange(self, handles: Sequence[Any]) -> Exchange:
        if can_pack(list(map(self.variable_of, handles))):
            return PackedVariables(self, handles)
        return super().exchange(handles)

    def ask_for_rows(self, handles: Collection[Any]) -> None:
        self._sparse = frozenset(map(id, handles))

    def read_rows(self, handle: Any, gradient: RowGradient) -> Array | None:
        variable = self.variable_of(handle)
        if tuple(variable.shape) != gradient.shape:
            return None
        return tensors.to_array(
            variable.sparse_read(tensors.to_tensor(aligned_copy(gradient.rows)))
        )

    def write_rows(self, handle: Any, rows: Array, values: Array) -> bool:
        variable = self.variable_of(handle)
        if variable.dtype is not tf.float32:
            return False
        indices, updates = tensors.to_tensor(aligned_copy(rows)), tensors.to_tensor(values)
        tf.raw_ops.ResourceScatterUpdate(resource=variable.handle, indices=indices, updates=updates)
        # That makes each later read copy the table, and Keras reads it for a lookup.
        tf.raw_ops.DisableCopyOnRead(resource=variable.handle)
        return True

    @property
    def compiles_shapes(self) -> bool:  # type: ignore[override]
        return self.jit_compile

    @property
    def gpu_id(self) -> devices.Device:  # type: ignore[override]
        if not tensors.gpu_count():
            return None
        first = next(iter(self.variables()), None)
        device = None if first is None else self.variable_of(first[1]).device
        return tensors.gpu_id_of(self.chosen_device or device or "GPU:0")

    def _on_device(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Call `function` on the device that the model was moved to.

        Otherwise TensorFlow computes on the first GPU, wherever the variables are.
        """
        with tf.device(self.chosen_device):
            return function(*arguments)

    def on_trial(self) -> contextlib.AbstractContextManager[Any]:
        return super().on_trial() if self.gpu_id is None else tensors.without_tf32()

    def forget_graphs(self) -> None:
        # For each state of the model and structure of the inputs, this holds the outcome of each
        # trace by the types and ranks that it was for, and which of those serves a shape.
        # It also keeps the variables alive, so that no others get the ids in its key.
        self._graphs: BoundedCache[tuple[dict[Any, list], BoundedCache, Any]] = BoundedCache(16)

    def reseed(self, generator: numpy.random.Generator) -> None:
        self.forget_graphs()  # They have the seeds of TensorFlow's stateful operations built in.

    def infer(self, inputs: ArgsKwargs, mode: Mode) -> Any:
        if self.chosen_device is None:
            return self._run(inputs, mode, False)
        return self._on_device(self._run, inputs, mode, False)

    def record(self, inputs: ArgsKwargs, mode: Mode) -> tuple[Any, VjpFunction]:
        if self.chosen_device is None:
            return self._run(inputs, mode, True)
        outputs, pullback = self._on_device(self._run, inputs, mode, True)
        return outputs, functools.partial(self._on_device, pullback)

    def _run(self, inputs: ArgsKwargs, mode: Mode, records: bool) -> Any:
        self.check_inputs(inputs, mode)
        if type(inputs) is pytree.FlatInputs:
            flat = inputs.tensors
        else:
            flat = list(map(_plain, pytree.leaves(inputs, self.is_tensor)))
        graph, self.is_checked = self._graph(inputs, flat, mode, records), False
        if isinstance(graph, graphs.TracedPass):
            for index, dtype in graph.casts:
                check_integers(self.to_array(flat[index]), dtype, f"Input {index}")
            return graph(flat)  # type: ignore[operator]
        # If this fails too, the fault is in the input, and this error is the one to show.
        result = self._record_eagerly(inputs, mode) if records else self.call(inputs, mode)[0]
        self._notice.give(self.module, graph)
        return result

    def _graph(self, inputs: ArgsKwargs, flat: list[tf.Tensor], mode: Mode, records: bool) -> Any:
        """Return a graph for these inputs, or the reason that there is none."""
        if tf.config.functions_run_eagerly():
            return ""
        if (structure := structure_key(self, inputs)) is None:
            return "an input is neither an array nor a plain value."
        listed, self.is_checked = self.variables(), True
        if listed is not self._listed[0]:
            self._listed = (listed, tuple([(id(handle), role) for _, handle, role in listed]))
        state = (self._listed[1], self.settings(), self.jit_compile, self._sparse)
        key, self.is_checked = (records, mode, structure, state), False
        if (entry := self._graphs.get(key)) is None:
            entry = self._graphs.put(key, ({}, BoundedCache(1024), tuple(self.variables())))
        traces, by_form, _ = entry
        if (graph := by_form.get(forms := forms_of(self, inputs))) is None:
            known = traces.setdefault(tuple([(x.dtype, len(x.shape)) for x in flat]), [])
            graph = by_form.put(forms, self._find(known, inputs, flat, mode, records))
        return graph

    def _find(
        self, known: list[Any], inputs: ArgsKwargs, flat: list[tf.Tensor], mode: Mode, records: bool
    ) -> Any:
        fixed = self.fixed_axes(inputs, mode)
        traced = [each for each in known if isinstance(each, graphs.TracedPass)]
        for graph in traced:
            if graph.takes(flat):
                return graph
        if len(known) >= MAX_TRACES:
            return (
                f"it needs a graph for each shape, and has had {MAX_TRACES}. If it reads x.shape, "
                "use ops.shape(x) or tf.shape(x) there."
            )
        _, treedef = pytree.flatten(inputs, self.is_tensor)

        def call(symbols: Sequence[tf.Tensor], training: bool = False) -> tuple[Any, Any]:
            return self.call(treedef.unflatten(symbols), Mode(training, mode.masked))

        outcome: Any = None
        for specs in _signatures(flat, fixed, traced):
            try:
                outcome = None if records else graphs.InferenceGraph(call, specs, self.jit_compile)
                if open_axes.has_open_length(specs) and self.has_own_code():
                    with undone(self, is_state):
                        plain = None if self.jit_compile else outcome
                        open_axes.check_open_axes(
                            call, plain or graphs.InferenceGraph(call, specs), flat
                        )
                outcome = outcome or graphs.TrainingGraph(
                    lambda x: call(x, mode.training),
                    specs,
                    self.trainable,
                    self.jit_compile,
                    self._sparse,
                )
                break
            except Exception as error:
                if passes_through(error):
                    raise
                outcome = _first_line(error)
        known.append(outcome)
        return outcome

    def trainable(self) -> list[tuple[Any, tf.Variable]]:
        """List each trainable variable once, after its handle."""
        found = {id(each): each for _, each, kind in self.variables() if kind == "trainable"}
        return [(handle, self.variable_of(handle)) for handle in found.values()]

    def _record_eagerly(self, inputs: ArgsKwargs, mode: Mode) -> tuple[Any, VjpFunction]:
        # One tensor given twice would get the sum of its gradients in both places.
        flat = [tf.identity(each) for each in pytree.leaves(inputs, self.is_tensor)]
        inputs = pytree.replace(inputs, self.is_tensor, flat)
        outputs, loss, tape = graphs.record(
            lambda: self.call(inputs, mode), flat, self.trainable, persistent=True
        )
        trainable = self.trainable()

        def pullback(
            roots: Sequence[Any], gradients: Sequence[Any], loss_scale: float, _retain_graph: bool
        ) -> Gradients:
            pairs = [] if loss is None else [(loss, graphs.seed_for(loss, loss_scale))]
            for root, gradient in zip(roots, gradients, strict=True):
                if gradient is not None and graphs.is_differentiable(root):
                    pairs.append((root, graphs.seed_for(root, gradient)))
            sources = [*flat, *(variable for _, variable in trainable)]
            found = graphs.differentiate(
                tape, [x for x, _ in pairs], [x for _, x in pairs], sources
            )
            handles = [handle for handle, _ in trainable]
            return graphs.split(graphs.densified(found, handles, self._sparse), len(flat), handles)

        return outputs, pullback


def _value(variable: tf.Variable) -> tf.Tensor:
    return tf.raw_ops.ReadVariableOp(resource=variable.handle, dtype=variable.dtype)


def _assign(variables: Sequence[tf.Variable], arrays: Sequence[Array]) -> None:
    pairs = zip(variables, arrays, strict=True)
    values = tensors.to_tensors([y.astype(x.dtype.as_numpy_dtype, copy=False) for x, y in pairs])
    for variable, value in zip(variables, values, strict=True):
        tf.raw_ops.AssignVariableOp(resource=variable.handle, value=value)


def _plain(tensor: Any) -> tf.Tensor:
    return tensor if isinstance(tensor, tf.Tensor) else tf.convert_to_tensor(tensor)


def _signatures(
    flat: list[tf.Tensor], fixed: dict[int, Any], traced: list[graphs.TracedPass]
) -> Iterator[list[tf.TensorSpec]]:
    """Yield signatures, from the most general that might work to the exact shapes."""
    general, batched = [], []
    for index, tensor in enumerate(flat):
        shape = list(tensor.shape)
        declared = fixed.get(id(tensor))
        if declared is not None and len(declared) == len(shape):
            free = {axis for axis, size in enumerate(declared) if size is None}
        else:
            # The last axis of floats is a width, until it is seen to vary.
            has_width = tensor.dtype.is_floating and len(shape) > 1
            seen = {graph.specs[index].shape[-1] for graph in traced} if has_width else set()
            free = set(range(len(shape) - (has_width and seen <= {shape[-1]})))
        general.append([None if axis in free else size for axis, size in enumerate(shape)])
        batched.append([None, *shape[1:]] if shape else [])
    tried = []
    for shapes in (general, batched, [list(tensor.shape) for tensor in flat]):
        if shapes not in tried:
            tried.append(shapes)
            yield [tf.TensorSpec(shape, x.dtype) for shape, x in zip(shapes, flat, strict=True)]


def _first_line(error: Exception) -> str:
    lines = [line for line in str(error).splitlines() if line.strip()] or [type(error).__name__]
    # Keras puts the name of the layer first, and the cause, in bold, after it.
    return " ".join(lines[:2]).replace("\x1b[1m", "").replace("\x1b[0m", "")


def device_name(gpu_id: int | None) -> str:
    """Return TensorFlow's name for a device, or raise `ShimError` if there is no such GPU."""
    if gpu_id is None:
        return "CPU:0"
    count = tensors.gpu_count()
    if gpu_id >= count:
        raise no_such_gpu(gpu_id, "TensorFlow", count)
    return f"GPU:{gpu_id}"
