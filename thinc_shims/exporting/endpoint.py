"""One model, ready to be written: its signature, its plan, and what it should compute."""

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy
from thinc.model import Model
from thinc.types import ArgsKwargs

from .. import structures
from ..arrays import on
from ..errors import ShimError
from ..shims.statistics import restore, snapshot
from ..shims.weights import PARAMETERS
from ..training.tree import filled_shims, members, nodes
from . import wrapped
from .plan import Graph, Plan, blame
from .rules import find_rule
from .signatures import nesting
from .signatures.description import Signature
from .signatures.example import Example
from .steps import Sequences, Tensor
from .trials import Arrays, trials


class Endpoint:
    def __init__(self, name: str, model: Model, X: Any, signature: Signature) -> None:
        self.name, self.signature = name, signature
        self.output_names = signature.user_outputs
        if not self.output_names:
            raise ShimError("The model returns no array, so there is nothing to export.")

        _check_built(model, signature)
        X = Example(model, X, False).like

        def live(arrays: Arrays) -> Arrays:
            # Copies, because Thinc's layers may work in place.
            own = [on(model.ops.xp, array.copy()) for array in arrays]
            Y = model.predict(nesting.unflatten(signature.input_structure, own, like=X))
            return [numpy.array(on(numpy, x)) for x in signature._flatten_outputs(Y, own)]

        example = [numpy.array(on(numpy, x), order="C") for x in signature.flatten_inputs(X)]
        with _stateless(model):
            found = trials(signature, example, live)
            self.trials = [trial.inputs for trial in found]
            self.expected = [trial.outputs for trial in found]
            graph = Graph(model, find_rule, wrapped.module)
            inputs = [
                graph.input(spec.name, spec.shape, [arrays[index] for arrays in self.trials])
                for index, spec in enumerate(signature.user_input_specs)
            ]
            result = graph.call(model, _symbolic(signature.input_structure, inputs))
        with blame(graph.where):
            outputs = dict(_outputs(signature.output_structure, result))
        self.plan = Plan(inputs, graph.steps, [outputs[i] for i in sorted(outputs)]).pruned()


def _check_built(model: Model, signature: Signature) -> None:
    """Running it would build it, and the export would hold random weights."""
    held = {member.path for member in members(model, PARAMETERS)}
    if missing := [path for path in signature.parameters if path not in held]:
        raise ShimError(
            f"Can't export the model: it has no {missing[0]!r}. Initialize or load it first, "
            "and if you pass a signature, take it from this model."
        )


@contextlib.contextmanager
def _stateless(model: Model) -> Iterator[None]:
    before = [
        (prefix, shim, snapshot(shim.weights))
        for position, layer in nodes(model)
        for prefix, shim in filled_shims(position, layer)
    ]
    try:
        yield
    finally:
        changed = [
            prefix + path for prefix, shim, saved in before for path in restore(shim.weights, saved)
        ]
    if changed:
        raise ShimError(
            f"Can't export the model: predict changes {changed[0]!r}, and an export keeps nothing "
            "between calls. Make that state an input and an output."
        )


def _symbolic(structure: Any, tensors: list[Tensor]) -> Any:
    if isinstance(structure, nesting.Leaf):
        return tensors[structure.index]
    if isinstance(structure, nesting.Sequences):
        assert structure.mask is not None
        return Sequences(tensors[structure.data], tensors[structure.mask])
    if (items := structures.children(structure)) is None:
        return structure
    filled = {key: _symbolic(item, tensors) for key, item in items.items()}
    return structures._refill(structure, filled)


def _outputs(structure: Any, result: Any) -> Iterator[tuple[int, Tensor]]:
    """The position of each output in the signature, with the tensor that the rules gave for it."""
    if isinstance(structure, nesting.Leaf) and isinstance(result, Tensor):
        yield structure.index, result
    elif isinstance(structure, nesting.Sequences) and isinstance(result, Sequences):
        yield structure.data, result.data
        if structure.mask is not None:
            yield structure.mask, result.mask
    elif nesting.positions(structure):
        is_leaf = isinstance(structure, nesting.Leaf | nesting.Sequences)
        wanted, given = structures.children(structure) or {}, structures.children(result) or {}
        if is_leaf or not wanted.keys() <= given.keys():
            raise ShimError(
                f"Its rules give a {type(result).__name__} where predict gives another structure. "
                "A rule must return what its layer's forward pass does."
            )
        for key, item in wanted.items():
            yield from _outputs(item, given[key])


def arguments_of(structure: Any) -> list[Any]:
    """The positional arguments of a SavedModel's endpoint, with an index for each input."""
    if isinstance(structure, ArgsKwargs):
        structure = (*structure.args, *[structure.kwargs][: len(structure.kwargs)])
    nested = positions_in(structure)
    return list(nested) if isinstance(nested, tuple | list) else [nested]


def positions_in(structure: Any) -> Any:
    """Each array's index, in tuples, lists and dicts, which load without the user's classes."""
    if isinstance(structure, nesting.Leaf | nesting.Sequences):
        found = nesting.positions(structure)
        return found[0] if len(found) == 1 else tuple(found)
    items = structures.children(structure) or {}
    kept = {key: positions_in(item) for key, item in items.items() if nesting.positions(item)}
    if isinstance(structure, tuple | list):
        return type(structure)(kept.values())
    return {str(key): value for key, value in kept.items()}
