"""`signature`: describing any framework's model, or a whole Thinc tree, as `torch.export` would."""

import functools
import numbers
import re
from collections.abc import Iterator
from typing import Any

from thinc.model import Model

from thinc_shims.arrays import Array, is_float
from thinc_shims.errors import ShimError
from thinc_shims.framework import passes_through
from thinc_shims.strings import dtype_name
from thinc_shims.tree import has_params, is_lazy, nodes

from .dimensions import Search, read_request
from .effects import Effects, observe
from .example import Example, name_of, path_of, unique
from .inventory import ties
from .naming import name_dimensions, output_shapes
from .nesting import Flat
from .sandbox import sandbox
from .signature import Signature
from .specs import InputKind, OutputKind, Spec


def signature(
    model: Any, X: Any, *, dims: Any = None, training: bool = False, loss: int | str | None = None
) -> Signature:
    """Describe what `model` takes, holds and gives for inputs like `X`, and change nothing in it.

    dims: By input name, a shape or `{axis: item}`. An item is a name or None for a dynamic
        dimension, or a size for a fixed one. Other axes are found by trial. False fixes all.
    training: Describe `begin_update` and its backprop, and not `predict`.
    loss: The position or name of the output that is a loss. It implies `training`.
    """
    with sandbox(model) as tree:
        return describe(tree, X, dims, bool(training) or loss is not None, loss)


_MUTATIONS = {
    InputKind.PARAMETER: OutputKind.PARAMETER_MUTATION,
    InputKind.BUFFER: OutputKind.BUFFER_MUTATION,
    InputKind.USER_INPUT: OutputKind.INPUT_MUTATION,
}
_GRADIENTS = {
    InputKind.PARAMETER: OutputKind.GRADIENT_TO_PARAMETER,
    InputKind.USER_INPUT: OutputKind.GRADIENT_TO_INPUT,
}


def describe(model: Model, X: Any, dims: Any, training: bool, loss: Any) -> Signature:
    example = Example(model, X, training)
    names = example.names()
    request = read_request(dims, example, names)
    effects = _observe(example, names, loss)
    search = Search(example, effects.outputs)
    search.find(request)
    name_dimensions(search)
    dimensions = search.dimensions()

    taken = set(names)
    output_names = _output_names(effects.outputs, taken)
    state = list(_state(effects, taken))
    given = [
        Spec(InputKind.USER_INPUT, name, path, dtype_name(array.dtype), shape)
        for name, path, array, shape in zip(
            names, example.paths, example.arrays, search.input_shapes(), strict=True
        )
    ]
    shapes = output_shapes(search, output_names, effects.other_shapes)
    returned = [
        Spec(
            OutputKind.LOSS if index == effects.loss else OutputKind.USER_OUTPUT,
            output_names[index],
            path_of("Y", effects.outputs.keys[index]),
            dtype_name(array.dtype),
            shapes[index],
        )
        for index, array in enumerate(effects.outputs.arrays)
    ]

    def derived(kinds: dict[Any, Any], form: str, paths: set[str], inputs: set[int]) -> list[Spec]:
        sources = [spec for spec in state if spec.path in paths and spec.kind in kinds]
        sources += [given[index] for index in sorted(inputs)]
        found = unique([form.format(spec.name) for spec in sources], taken)
        return [
            Spec(kinds[x.kind], name, x.path, x.dtype, x.shape, target=x.name)
            for name, x in zip(found, sources, strict=True)
        ]

    outputs = [
        *derived(_MUTATIONS, "new_{}", effects.changed, effects.changed_inputs),
        *returned,
        *[
            Spec(OutputKind.LOSS, unique([_mangled(path)], taken)[0], path, "float32", ())
            for path in effects.added_losses
        ],
        *derived(_GRADIENTS, "d_{}", effects.reached, effects.reached_inputs),
    ]
    structures = (example.structure, effects.outputs.structure)
    return Signature(
        (*state, *given), tuple(outputs), *structures, dimensions, ties(model), training
    )


def _observe(example: Example, names: list[str], loss: Any) -> Effects:
    model = example.model
    try:
        if is_lazy(model):
            model.predict(example.nested(example.copies()))
        return observe(example, functools.partial(_loss_position, loss, names))
    except ShimError:
        raise
    except Exception as error:
        if passes_through(error):
            raise
        for prefix, node in nodes(model):
            if not has_params(node):
                raise ShimError(
                    f"Layer {node.name!r} at {prefix!r} has no weights yet. Call initialize first."
                ) from error
        given = ", ".join(f"{array.dtype} {array.shape}" for array in example.arrays)
        raise ShimError(
            f"The model failed on the input {given}. Pass an X that it takes.\n"
            f"{type(error).__name__}: {error}"
        ) from error


def _output_names(outputs: Flat, taken: set[str]) -> list[str]:
    return unique([name_of("output", key) for key in outputs.keys], taken)


def _loss_position(loss: Any, inputs: list[str], outputs: Flat) -> int | None:
    arrays, names = outputs.arrays, _output_names(outputs, set(inputs))
    if loss is None:
        scalars = [index for index, x in enumerate(arrays) if is_float(x.dtype) and not x.ndim]
        return scalars[0] if len(scalars) == 1 else None
    if isinstance(loss, str) and loss in names:
        index = names.index(loss)
    elif (
        isinstance(loss, numbers.Integral)
        and type(loss) is not bool
        and 0 <= int(loss) < len(names)
    ):
        index = int(loss)
    else:
        raise ShimError(f"loss is {loss!r}. Give the position or name of one of {names}.")
    if arrays[index].size != 1 or not is_float(arrays[index].dtype):
        raise ShimError(
            f"The output {names[index]!r} is {arrays[index].dtype} of shape {arrays[index].shape}, "
            "but a loss is one float. Without `loss`, training=True describes backprop(dY)."
        )
    return index


def _state(effects: Effects, taken: set[str]) -> Iterator[Spec]:
    def spec(kind: InputKind, path: str, value: Array, **flags: Any) -> Spec:
        name = unique([_mangled(f"{kind.value[0]}_{path}")], taken)[0]
        return Spec(kind, name, path, value.dtype.name, value.shape, **flags)

    held = effects.held.items()
    for path, x in held:
        if x.kind in ("trainable", "frozen"):
            yield spec(InputKind.PARAMETER, path, x.value, trainable=x.kind == "trainable")
    for path, x in held:
        if x.kind in ("buffer", "transient"):
            yield spec(InputKind.BUFFER, path, x.value, persistent=x.kind == "buffer")
    for path, value in effects.constants.items():
        yield spec(InputKind.CONSTANT, path, value)
    for path, x in held:
        # Every JAX model is given an RNG of ours, which only training draws from.
        if x.kind == "rng" and (path in effects.changed or not path.endswith("<rng>")):
            yield spec(InputKind.RNG_STATE, path, x.value)
    for name, value in effects.drawn.items():
        yield spec(InputKind.RNG_STATE, f"<{name}>", value)


def _mangled(path: str) -> str:
    return name_of("added", (re.sub("[<>]", "", path.lower()),))
