"""A Thinc model as a differentiable JAX function."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.export
import jax.numpy as jnp
import numpy
from jax.experimental import io_callback
from jax.extend.core import Primitive

from thinc_shims.arrays import (
    Array,
    aligned_copy,
    check_integers,
    is_equal,
    is_float,
    module_of,
    on,
)
from thinc_shims.errors import UNCHANGED, ShimError
from thinc_shims.hosting.calls import NOT_BATCHABLE, NOT_EXPORTABLE, SECOND_DERIVATIVE, HostCall
from thinc_shims.hosting.guest import Guest, GuestPass
from thinc_shims.hosting.host import Host
from thinc_shims.hosting.ownership import constraint_of
from thinc_shims.hosting.residuals import ResidualStore
from thinc_shims.hosting.shapes import ArraySpec, OutputSpecs
from thinc_shims.interrupts import uninterrupted

from . import _compat
from .programs import make_room
from .tensors import adopted, own_tensors, to_array

_residuals = ResidualStore()


def _refuse(message: str, *_args: Any, **_kwargs: Any) -> Any:
    raise ShimError(message)


def _lower(context: Any, *values: Any) -> Any:
    if _compat.is_for_export(context):
        raise ShimError(NOT_EXPORTABLE)
    return values


@functools.cache
def _guard() -> Primitive:
    """Make the identity that precedes each callback, to say why a transformation can't pass."""
    guard = Primitive("thinc_guard")
    guard.multiple_results = True
    guard.def_impl(lambda *values: values)
    guard.def_abstract_eval(lambda *types: types)
    _compat.register_rules(
        guard,
        lowering=_lower,
        jvp=functools.partial(_refuse, SECOND_DERIVATIVE),
        batching=functools.partial(_refuse, NOT_BATCHABLE),
    )
    return guard


def is_tensor(obj: Any) -> bool:
    return isinstance(obj, jax.Array | numpy.ndarray)


def view(tensor: jax.Array) -> Array | None:
    return None if tensor.is_deleted() else to_array(tensor)


def _is_traced(tensors: Sequence[Any]) -> bool:
    tracer = _compat.tracer_class()
    return any(isinstance(x, tracer) for x in tensors)


def _canonical(array: Array, name: str) -> Array:
    dtype = jax.dtypes.canonicalize_dtype(array.dtype)
    check_integers(array, dtype, name)
    return array.astype(dtype, copy=False)


def _callback(
    function: Callable[[list[Array]], Sequence[Array]],
    given: Sequence[Any],
    specs: Sequence[ArraySpec],
) -> list[jax.Array]:
    """Stage `function`, whose arguments are valid only until it returns."""
    types = [jax.ShapeDtypeStruct(x.shape, jax.dtypes.canonicalize_dtype(x.dtype)) for x in specs]

    def compute(*buffers: Any) -> list[Array]:
        results = function([numpy.asarray(x) for x in buffers])
        return [_canonical(on(numpy, x), "An output") for x in results]

    def fill(_context: Any, targets: list[Any], *buffers: Any) -> None:
        for target, result in zip(targets, compute(*buffers), strict=True):
            numpy.asarray(target)[...] = result

    if jax.default_backend() != "cpu":
        return io_callback(compute, types, *given)
    _compat.allow_callbacks_in_checkpoints()
    # io_callback copies its arguments on the threads that are waiting for it, and can deadlock.
    return _compat.BUFFER_CALLBACK.require()(fill, types, has_side_effect=True)(*given)


def mapped(function: Callable[[Array], Array], tensor: jax.Array) -> jax.Array:
    """Put a tensor through a function of arrays that keeps shapes and types."""
    spec = ArraySpec(tensor.shape, tensor.dtype)
    return _callback(lambda arrays: [function(arrays[0])], [tensor], [spec])[0]


@jax.tree_util.register_static
class _Kept:
    """A residual that carries an eager pass to its backward pass, and is freed with that."""

    def __init__(self, done: GuestPass) -> None:
        self.done = done


class _Operation:
    """A hosted call. `slots` says where each of the host's weights goes among the guest's."""

    promised: OutputSpecs

    def __init__(
        self, guest: Guest, call: HostCall, slots: Sequence[int], trainable: Sequence[bool]
    ) -> None:
        self.guest, self.call, self.slots, self.trainable = guest, call, slots, trainable
        held = guest.weights
        self.buffers = [i for i in slots if held and held[i].kind == "buffer"]
        self.places = [*range(call.size), *(call.size + i for i in slots)]
        self.length = call.size + (len(held) if guest.host_owns else 1)

    def _spread(self, values: Sequence[Any], default: Any) -> list[Any]:
        by_place = dict(zip(self.places, values, strict=True))
        return [by_place.get(place, default) for place in range(self.length)]

    def forward(self, records: bool, *tensors: jax.Array) -> tuple[list[jax.Array], Any]:
        guest, size = self.guest, self.call.size
        tensors = _guard().bind(*tensors)
        self.specs = specs = [ArraySpec(x.shape, x.dtype) for x in tensors]
        self.wanted = [*(is_float(x.dtype) for x in specs[:size]), *self.trainable]
        wanted = self._spread(self.wanted, False) if records else None
        if not _is_traced(tensors):
            done = guest.forward(self.call, self._spread([*map(to_array, tensors)], None), wanted)
            arrays = done.take_outputs()
            self.promised = OutputSpecs(done.treedef, [ArraySpec(x.shape, x.dtype) for x in arrays])
            arrays += [done.statistics[i] for i in self.buffers]
            return own_tensors([_canonical(x, "An output") for x in arrays]), _Kept(done)
        self.promised = promised = self._output_specs(specs[:size])
        if any(None in spec.shape for spec in promised.specs):
            raise ShimError(
                "JAX needs every size of an output, and only the first may be left as None. "
                "Make output_shape a function of the inputs' shapes."
            )

        def compute(arrays: list[Array]) -> list[Array]:
            done = guest.forward(self.call, self._spread(arrays, None), wanted, temporary=True)
            outputs = [*done.take_promised(promised), *(done.statistics[i] for i in self.buffers)]
            return [*outputs, numpy.array(_residuals.put(done) if records else 0, "int32")]

        by_place = self._spread(specs, None)
        state = [by_place[size + i] for i in self.buffers]
        results = [*promised.specs, *state, ArraySpec((), numpy.dtype("int32"))]
        *outputs, key = _callback(compute, tensors, results)
        return outputs, key

    def _output_specs(self, inputs: list[ArraySpec]) -> OutputSpecs:
        # Keras finds the shapes of a layer that calls a host by tracing with symbolic rows.
        rows = inputs[0].shape[0] if inputs and inputs[0].shape else None
        if self.guest.shapes.declared is not None or not jax.export.is_symbolic_dim(rows):
            return self.guest.output_specs(self.call, inputs)
        opened = [
            ArraySpec(tuple([None if jax.export.is_symbolic_dim(n) else n for n in shape]), dtype)
            for shape, dtype in inputs
        ]
        treedef, specs = self.guest.output_specs(self.call, opened)
        specs = [
            ArraySpec((rows, *shape[1:]) if shape[:1] == (None,) else shape, dtype)
            for shape, dtype in specs
        ]
        return OutputSpecs(treedef, specs)

    def backward(self, key: Any, d_outputs: Sequence[Any]) -> tuple[Any, ...]:
        floats = [i for i, spec in enumerate(self.promised.specs) if is_float(spec.dtype)]
        sources = [i for i, is_wanted in enumerate(self.wanted) if is_wanted]
        kept = key.done if isinstance(key, _Kept) else None
        given = _guard().bind(*[d_outputs[i] for i in floats], *([key] if kept is None else []))

        def compute(arrays: list[Array]) -> list[Array]:
            keep = any(shim.retain_graph for shim in self.guest.shims)
            done = _residuals.get(int(arrays[-1]), keep) if kept is None else kept
            seeds = dict(zip(floats, arrays, strict=False))
            count = len(self.promised.specs)
            found = done.backward([seeds.get(i) for i in range(count)], again=kept is not None)
            places = [self.places[i] for i in sources]
            return [done.zeros(i) if found[i] is None else found[i] for i in places]

        if _is_traced(given):
            results = _callback(compute, given, [self.specs[i] for i in sources])
        else:
            results = own_tensors(compute([to_array(x) for x in given]))
        by_index = dict(zip(sources, results, strict=True))
        return tuple([by_index.get(index) for index in range(len(self.specs))])


def run(
    guest: Guest,
    args: tuple,
    kwargs: dict[str, Any],
    weights: Sequence[Any],
    training: bool,
    trainable: Sequence[bool],
) -> tuple[Any, dict[int, jax.Array]]:
    """Call the guest on all of the host's weights, as `HostedCall` describes."""
    return _run(guest, args, kwargs, dict(enumerate(weights)), training, trainable)


def _run(
    guest: Guest,
    args: tuple,
    kwargs: dict[str, Any],
    weights: Mapping[int, Any],
    training: bool,
    trainable: Sequence[bool],
) -> tuple[Any, dict[int, jax.Array]]:
    """Call the guest on some weights by position, and on its own for the rest."""
    make_room()
    call, inputs = HostCall.of(args, kwargs, is_tensor, training)
    inputs = [x if isinstance(x, jax.Array) else adopted(x, "An input") for x in inputs]
    operation = _Operation(guest, call, list(weights), trainable)
    function = jax.custom_vjp(lambda *tensors: operation.forward(False, *tensors)[0])
    function.defvjp(lambda *tensors: operation.forward(True, *tensors), operation.backward)
    outputs = function(*inputs, *weights.values())
    count = len(operation.promised.specs)
    statistics = dict(zip(operation.buffers, outputs[count:], strict=True))
    return operation.promised.treedef.unflatten(outputs[:count]), statistics


class ThincFunction(Host):
    def __init__(self, guest: Guest) -> None:
        guest.warn_of_constraints(
            "only when hosted.params is assigned, so assign it and read it back after each step"
        )
        self._guest = guest
        held = self._joined().weights
        self._slots = {x.path: i for i, x in enumerate(held) if x.kind == "trainable"}
        if not guest.host_owns:
            self._slots = {"anchor": 0}

    @property
    def params(self) -> dict[str, jax.Array]:
        """A copy of the trainable weights, by path. Assign a dict to make it the current ones."""
        if not self._guest.host_owns:
            return {"anchor": jnp.zeros(())}
        self._joined().follow()
        held = self._guest.weights
        with jax.ensure_compile_time_eval():
            arrays = [_canonical(held[i].read(), path) for path, i in self._slots.items()]
            tensors = own_tensors(list(map(aligned_copy, arrays)))
        return dict(zip(self._slots, tensors, strict=True))

    @params.setter
    def params(self, params: Mapping[str, Any]) -> None:
        weights = self._checked(params)
        if _is_traced(list(weights.values())):
            raise ShimError("Can't assign params inside a transformation. Pass them to apply.")
        arrays = {index: to_array(tensor) for index, tensor in weights.items()}
        jax.effects_barrier()
        guest = self._joined()
        with uninterrupted():
            guest.follow()
            if guest.ownership is not None:
                guest.ownership.hold_modes()
            stepped = []
            with guest.running(False):
                for index, weight in enumerate(guest.weights):
                    if index in arrays:
                        now = weight.read()
                        value = aligned_copy(on(module_of(now), arrays[index]), now.dtype)
                        if constraint_of(weight) is not None and not is_equal(value, now):
                            stepped.append(index)
                        weight.replace(value)
            if guest.ownership is not None:
                guest.ownership.constrain(stepped)

    def __call__(self, *args: Any, training: bool = False, **kwargs: Any) -> Any:
        """Run with the weights that the model has at that moment, also under `jit`."""
        return _run(self._joined(), args, kwargs, {}, training, [])[0]

    def apply(
        self, params: Mapping[str, Any], /, *args: Any, training: bool = False, **kwargs: Any
    ) -> Any:
        """Run with these weights, and leave the current ones as they are."""
        weights = self._checked(params)
        return _run(self._joined(), args, kwargs, weights, training, [True] * len(weights))[0]

    def _checked(self, params: Any) -> dict[int, jax.Array]:
        if not isinstance(params, Mapping) or params.keys() != self._slots.keys():
            found = list(params) if isinstance(params, Mapping) else type(params).__name__
            raise ShimError(
                f"params must be a dict with the keys {list(self._slots)}, not {found}. "
                "Start from hosted.params."
            )
        ownership, weights = self._joined().ownership, {}
        for path, index in self._slots.items():
            value = params[path]
            weights[index] = value if isinstance(value, jax.Array) else adopted(value, repr(path))
            shape = () if ownership is None else ownership.shown[ownership.weights[index]].shape
            if weights[index].shape != shape or not is_float(weights[index].dtype):
                raise ShimError(
                    f"params[{path!r}] is {weights[index].dtype} {weights[index].shape}, but the "
                    f"model has floats of shape {shape} there. {UNCHANGED}"
                )
        return weights

    def __repr__(self) -> str:
        return f"ThincFunction({self._guest.model.name})"


HOST = ThincFunction
