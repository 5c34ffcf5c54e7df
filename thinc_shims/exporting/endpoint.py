"""One model, ready to be written: its signature, its plan, and what it should compute."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from thinc.model import Model
from thinc.types import ArgsKwargs

from thinc_shims import pytree
from thinc_shims.arrays import on
from thinc_shims.backend.effects import undone
from thinc_shims.errors import ShimError
from thinc_shims.interrupts import guarded
from thinc_shims.shims.weights import PARAMETERS
from thinc_shims.signatures import nesting
from thinc_shims.signatures.example import Example
from thinc_shims.signatures.signature import Signature, flatten_outputs
from thinc_shims.signatures.tracer import tracer_of
from thinc_shims.strings import STRING
from thinc_shims.tree import named_weights, wrapped_models

from . import wrapped
from .comparing import compare
from .plan import ExportPlan, Graph, export_context
from .progress import stage
from .rules import find_rule
from .samples import Arrays, sample_runs
from .steps import MaskedTensor, Tensor, as_sample


class Endpoint:
    def __init__(self, name: str, model: Model, X: Any, signature: Signature) -> None:
        self.name, self.signature = name, signature
        self.output_names = signature.user_outputs
        if not self.output_names:
            raise ShimError("The model returns no array, so there is nothing to export.")

        _check_built(model, signature)
        X = Example(model, X, False).like

        def live(arrays: Arrays) -> Arrays:
            # The model gets copies, because Thinc's layers may work in place.
            own = [x.copy() if x.dtype == STRING else on(model.ops.xp, x.copy()) for x in arrays]
            Y = model.predict(nesting.unflatten(signature.input_structure, own, like=X))
            return list(map(as_sample, flatten_outputs(signature, Y, own)))

        self.example = example = list(map(as_sample, signature.flatten_inputs(X)))
        with _stateless(model):
            found = sample_runs(signature, example, live)
            self.trials = [trial.inputs for trial in found]
            self.expected = [trial.outputs for trial in found]
            graph = Graph(model, find_rule, wrapped.module)
            inputs = [
                graph.input(spec.name, spec.shape, [arrays[index] for arrays in self.trials])
                for index, spec in enumerate(signature.user_input_specs)
            ]
            result = graph.call(model, _symbolic(graph, signature.input_structure, inputs))
        with export_context(graph.where):
            outputs = dict(_outputs(signature.output_structure, result))
        self.plan = ExportPlan(inputs, graph.steps, [outputs[i] for i in sorted(outputs)]).pruned()

    def check(self, run: Callable[[Sequence[Any]], Sequence[Any]], tolerance: float) -> None:
        """Raise an error unless the whole artifact agrees with the live model."""
        stage("checking the result")
        compare(run, self.trials, self.expected, tolerance, self.plan.calls)


def _check_built(model: Model, signature: Signature) -> None:
    """Refuse a model that lacks a weight of the signature.

    Running it would build it, and the export would hold random weights.
    """
    held = {weight.path for weight in named_weights(model, PARAMETERS)}
    if missing := [path for path in signature.parameters if path not in held]:
        raise ShimError(
            f"Can't export the model: it has no {missing[0]!r}. Initialize or load it first, "
            "and if you pass a signature, take it from this model."
        )


@contextlib.contextmanager
def _stateless(model: Model) -> Iterator[None]:
    """Undo what the block does to the models' statistics, and refuse the export if it did any."""
    with guarded(), contextlib.ExitStack() as stack:
        changes = {
            prefix: stack.enter_context(undone(shim.weights.backend))
            for prefix, _, shim in wrapped_models(model)
        }
        for _, _, shim in wrapped_models(model):
            tracer_of(shim.backend).prepare(shim.backend, stack)
        yield
    if changed := [prefix + path for prefix, paths in changes.items() for path in paths]:
        raise ShimError(
            f"Can't export the model: predict changes {changed[0]!r}, and an export keeps nothing "
            "between calls. Make that state an input and an output."
        )


def _symbolic(graph: Graph, structure: Any, tensors: list[Tensor]) -> Any:
    if isinstance(structure, nesting.Leaf):
        return tensors[structure.index]
    if isinstance(structure, nesting.Sequences):
        assert structure.mask is not None
        if structure.form == "ragged":
            graph.ragged_masks.add(tensors[structure.mask])
        return MaskedTensor(tensors[structure.data], tensors[structure.mask])
    if (items := pytree.children(structure)) is None:
        return structure
    filled = {key: _symbolic(graph, item, tensors) for key, item in items.items()}
    return pytree.with_children(structure, filled)


def _outputs(structure: Any, result: Any) -> Iterator[tuple[int, Tensor]]:
    """Yield each output's position in the signature, and the tensor that the rules gave for it."""
    if isinstance(structure, nesting.Leaf) and isinstance(result, Tensor):
        yield structure.index, result
    elif isinstance(structure, nesting.Sequences) and isinstance(result, MaskedTensor):
        yield structure.data, result.data
        if structure.mask is not None:
            yield structure.mask, result.mask
    elif nesting.positions(structure):
        is_leaf = isinstance(structure, nesting.Leaf | nesting.Sequences)
        wanted, given = pytree.children(structure) or {}, pytree.children(result) or {}
        if is_leaf or not wanted.keys() <= given.keys():
            raise ShimError(
                f"Its rules give a {type(result).__name__} where predict gives another structure. "
                "A rule must return what its layer's forward pass does."
            )
        for key, item in wanted.items():
            yield from _outputs(item, given[key])


def arguments_of(structure: Any) -> list[Any]:
    """List the positional arguments of a SavedModel's endpoint, with an index for each input."""
    if isinstance(structure, ArgsKwargs):
        structure = (*structure.args, *[structure.kwargs][: len(structure.kwargs)])
    nested = positions_in(structure)
    return list(nested) if isinstance(nested, tuple | list) else [nested]


def positions_in(structure: Any) -> Any:
    """Nest each array's index in tuples, lists and dicts, which load without the user's classes."""
    if isinstance(structure, nesting.Leaf | nesting.Sequences):
        found = nesting.positions(structure)
        return found[0] if len(found) == 1 else tuple(found)
    items = pytree.children(structure) or {}
    kept = {key: positions_in(item) for key, item in items.items() if nesting.positions(item)}
    if isinstance(structure, tuple | list):
        return type(structure)(kept.values())
    return {str(key): value for key, value in kept.items()}
