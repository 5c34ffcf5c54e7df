"""Every use of the private names of JAX, Flax and their exporter, and what is done without each."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.export
import numpy
from jax.extend.core import Jaxpr, Literal, Primitive

from thinc_shims.arrays import FLOAT32
from thinc_shims.framework import require
from thinc_shims.private_api import PrivateAttribute, PrivateName

# The prefixes of the attributes in which NNX keeps its own record of a module.
NNX_BOOKKEEPING = ("_pytree__", "_object__")


# Arrays

_SLOWER = "each step takes longer"

# `jax.device_put` ends in this, after checks that take nine tenths of its time.
BATCHED_DEVICE_PUT = PrivateName("jaxlib.xla_client", "batched_device_put", _SLOWER)
SHAPED_ARRAY = PrivateName("jax.core", "ShapedArray", _SLOWER)


@functools.lru_cache(4096)
def float32_type(shape: tuple[int, ...]) -> Any:
    """Return the type that `BATCHED_DEVICE_PUT` takes for an array of this shape."""
    return SHAPED_ARRAY.require()(shape, FLOAT32)


def checked_device_put(array: numpy.ndarray, sharding: Any) -> jax.Array:
    """Place an array the public way, because a name that the direct way needs is gone."""
    (SHAPED_ARRAY if BATCHED_DEVICE_PUT.value else BATCHED_DEVICE_PUT).warn()
    return jax.device_put(array, sharding)


# Programs

_ELIMINATE = PrivateName(
    "jax.interpreters.partial_eval",
    "dce_jaxpr",
    "a weight that only an unused output needs may get a gradient of zeros, and JAX models can't "
    "be exported to ONNX",
)


def used_inputs(jaxpr: Jaxpr) -> list[bool]:
    """Tell for each input of a program whether an output depends on it."""
    if eliminate := _ELIMINATE.get():
        return eliminate(jaxpr, [True] * len(jaxpr.outvars))[1]
    # This doesn't look inside loops and inner functions, and so takes all their inputs as used.
    used = {each for each in jaxpr.outvars if not isinstance(each, Literal)}
    for step in reversed(jaxpr.eqns):
        if used.intersection(step.outvars):
            used.update(each for each in step.invars if not isinstance(each, Literal))
    return [each in used for each in jaxpr.invars]


def without_dead_code(jaxpr: Jaxpr) -> Jaxpr:
    """Drop the steps that no output needs, and keep all inputs."""
    return _ELIMINATE.require()(jaxpr, [True] * len(jaxpr.outvars), instantiate=True)[0]


@contextlib.contextmanager
def symbolic_onnx_shapes() -> Iterator[None]:
    """Patch `onnx_ir.Shape` to take JAX's symbolic sizes by their names.

    Many of jax2onnx's rules hand it such a size, which it would ask for an integer.
    """
    shape = require("onnx_ir").Shape
    init = shape.__init__

    def named(self: Any, dims: Any, /, *args: Any, **kwargs: Any) -> None:
        init(self, [str(n) if jax.export.is_symbolic_dim(n) else n for n in dims], *args, **kwargs)

    shape.__init__ = named
    try:
        yield
    finally:
        shape.__init__ = init


def divides_sizes(node: Any) -> bool:
    """Tell whether jax2onnx wrote this Div for the `//` of a symbolic size."""
    return "dimexpr_div" in node.output[0]


# Hosts and PyLayers

_MLIR = "jax.interpreters.mlir"
_NO_HOST = "JAX can't host a Thinc model"
_NO_COMPILED_HOST = "a hosted model can't run under jit"
_OWN_ERROR = "a transformation that a hosted model can't go through fails with JAX's own error"

_TRACER = PrivateName("jax.core", "Tracer", f"{_NO_HOST} or run a PyLayer")
_CONCRETE_VALUE = PrivateAttribute(
    "jax.core.Tracer", "to_concrete_value", "a PyLayer can't run inside a transformation"
)
_REGISTER_LOWERING = PrivateName(_MLIR, "register_lowering", _NO_HOST)
_JVP_RULES = PrivateName("jax.interpreters.ad", "primitive_jvps", _OWN_ERROR)
_BATCHING_RULES = PrivateName("jax.interpreters.batching", "fancy_primitive_batchers", _OWN_ERROR)
_MODULE = PrivateAttribute(f"{_MLIR}.LoweringRuleContext", "module_context", _NO_COMPILED_HOST)
_PARAMETERS = PrivateAttribute(f"{_MLIR}.ModuleContext", "lowering_parameters", _NO_COMPILED_HOST)
_FOR_EXPORT = PrivateAttribute(f"{_MLIR}.LoweringParameters", "for_export", _NO_COMPILED_HOST)
BUFFER_CALLBACK = PrivateName(
    "jax.experimental.buffer_callback", "buffer_callback", f"{_NO_COMPILED_HOST} on the CPU"
)
_NO_CHECKPOINT = "a hosted model can't run inside jax.checkpoint"
_CHECKPOINT_EFFECTS = PrivateName("jax._src.effects", "remat_allowed_effects", _NO_CHECKPOINT)
_CALLBACK_EFFECT = PrivateName("jax._src.buffer_callback", "BufferCallbackEffect", _NO_CHECKPOINT)


def allow_callbacks_in_checkpoints() -> None:
    """Let `jax.checkpoint` take a `BUFFER_CALLBACK`, which it then runs only once."""
    allowed, effect = _CHECKPOINT_EFFECTS.get(), _CALLBACK_EFFECT.get()
    if allowed is not None and effect is not None:
        allowed.add_type(effect)


def tracer_class() -> type:
    return _TRACER.require()


def is_abstract(tensor: Any) -> bool:
    """Tell whether `tensor` is a tracer that has no value, as under `jit` but not under `grad`."""
    return isinstance(tensor, tracer_class()) and _CONCRETE_VALUE.require(tensor)() is None


def register_rules(
    primitive: Primitive, *, lowering: Callable, jvp: Callable, batching: Callable
) -> None:
    """Say how a primitive is compiled, differentiated and vectorized."""
    _REGISTER_LOWERING.require()(primitive, lowering)
    for table, rule in ((_JVP_RULES.get(), jvp), (_BATCHING_RULES.get(), batching)):
        if table is not None:
            table[primitive] = rule


def is_for_export(context: Any) -> bool:
    """Tell from the context of a lowering rule whether `jax.export` is the caller."""
    return _FOR_EXPORT.require(_PARAMETERS.require(_MODULE.require(context)))
