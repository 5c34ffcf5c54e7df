"""Finding a tree's weights by globs over their paths."""

import difflib
import fnmatch
import re
from collections.abc import Collection, Iterable, Iterator

from thinc.model import Model

from thinc_shims import tree
from thinc_shims.errors import ShimError, listed
from thinc_shims.shims.weights import PARAMETERS
from thinc_shims.tree import Weight

Match = str | Iterable[str]

_NEAREST = 5


def check_model(model: object) -> None:
    if not isinstance(model, Model):
        raise ShimError(
            f"The first argument must be a Thinc model, not a {type(model).__name__}. "
            "Pass a framework's model as the layer that `wrap` made of it."
        )


def matching(
    model: Model, match: Match, kinds: Collection[str] = PARAMETERS
) -> dict[str, list[Weight]]:
    """Return the weights that each glob matches.

    It is an error if one matches nothing, or might have been meant for weights that aren't listed.
    """
    check_model(model)
    weights = tree.named_weights(model, kinds)
    by_path = {weight.path: weight for weight in weights}
    found = {}
    for glob in _globs(match):
        if glob in by_path:
            found[glob] = [by_path[glob]]
            continue
        _refuse_hidden_weights(model, glob)
        found[glob] = [by_path[path] for path in _filter(by_path, glob)]
        if not found[glob]:
            raise ShimError(f"{glob!r} matches no weight. {_advice(model, glob, list(by_path))}")
    return found


def matched(model: Model, match: Match, kinds: Collection[str] = PARAMETERS) -> list[Weight]:
    """List, once each, the weights that any glob matches."""
    return list(dict.fromkeys(x for found in matching(model, match, kinds).values() for x in found))


def _globs(match: Match) -> list[str]:
    globs = [match] if isinstance(match, str) or not isinstance(match, Iterable) else list(match)
    if not globs or not all(isinstance(glob, str) for glob in globs):
        raise ShimError(f'match must be a glob such as "0/*", or a list of them, not {match!r}.')
    return globs


def _filter(paths: Iterable[str], glob: str) -> list[str]:
    return list(filter(re.compile(fnmatch.translate(glob)).match, paths))


def _refuse_hidden_weights(model: Model, glob: str) -> None:
    start = re.split(r"[*?[]", glob)[0]
    for prefix, problem in _hidden_parts(model):
        if start.startswith(prefix) or (start != glob and prefix.startswith(start)):
            raise ShimError(f"Can't match {glob!r}: {problem}")
    for prefix, node in tree.nodes(model):
        unset = [prefix + name for name in node.param_names if not node.has_param(name)]
        if wanted := _filter(unset, glob):
            raise ShimError(
                f"Can't match {glob!r}: {wanted[0]!r} has no value yet. "
                "Call model.initialize(X, Y) first."
            )


def _hidden_parts(model: Model) -> Iterator[tuple[str, str]]:
    """Yield the prefix of each part whose weights can't be listed, and the reason."""
    for prefix, _, shim in tree.visible_models(model):
        if shim.weights.internals.awaits_weights():
            yield (
                prefix,
                f"{shim.label} has yet to make its weights. Call model.initialize(X) first.",
            )
    for prefix, _, shim in tree.empty_slots(model):
        yield prefix, f"{shim.label} holds no model yet. Initialize or load it first."
    for prefix, node in tree.empty_foreign_shims(model):
        yield prefix, f"layer {node.name!r} holds no model yet. Initialize or load it first."
    yield from tree.hidden_weights(model)


def _advice(model: Model, glob: str, paths: list[str]) -> str:
    if not tree.is_built(model) and not paths:
        return "The model has no weights yet. Call model.initialize(X, Y) first."
    if not paths:
        return "The model has no weights."
    first = {x.identity: x.path for x in tree.named_weights(model, PARAMETERS)}
    for prefix, _, shim in tree.visible_models(model):
        slots = {prefix + path: slot for path, slot in shim.weights.paths.items()}
        for path in _filter(slots, glob):
            if slots[path] in first:
                return f"{path!r} is tied to {first[slots[path]]!r}, and goes by that path."
    # The usual slips are a missing position at the start, and a missing `*` at the end.
    word = glob.strip("*")
    nearest = _filter(paths, f"*{word}*") or difflib.get_close_matches(word, paths, _NEAREST, 0)
    return f"The nearest paths are {listed(nearest[:_NEAREST])}. parameters(model) has them all."
