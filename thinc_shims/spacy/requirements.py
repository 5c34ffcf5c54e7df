"""Telling `spacy package` which frameworks a pipeline needs."""

import functools
import inspect
import weakref
from collections.abc import Callable, Iterator, Sequence
from importlib import metadata
from typing import Any

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version
from thinc.model import Model

from thinc_shims.checkpoint.pipelines import is_language, models_of
from thinc_shims.shims.shim import WHEN_FILLED
from thinc_shims.tree import empty_slots, nodes, wrapped_models

PACKAGES = "packages"
"""The attribute in which a layer names the top-level packages that it needs."""

_providers = functools.cache(metadata.packages_distributions)


def requirements() -> Callable[[Any], Any]:
    """Return the `after_pipeline_creation` callback that lists the frameworks in the meta."""
    return _add_requirements


def list_in_calling_pipeline(model: Model) -> None:
    """List a model's requirements in the pipeline that is making it, if one is.

    spaCy tells an architecture nothing of its pipeline, so that is found on the stack.
    """
    frame = inspect.currentframe()
    while frame is not None:
        if "self" in frame.f_code.co_varnames and is_language(nlp := frame.f_locals.get("self")):
            _add_requirements(nlp, [model])
            return
        frame = frame.f_back


def _add_requirements(nlp: Any, new: Sequence[Model] = ()) -> Any:
    models = [*models_of(nlp).values(), *new]
    packages = {package for model in models for package in packages_of(model)}
    nlp.meta["requirements"] = with_requirements(nlp.meta.get("requirements", []), packages)
    for model in models:
        for _, _, shim in empty_slots(model):
            WHEN_FILLED[shim] = functools.partial(_list_again, weakref.ref(nlp))
    return nlp


def with_requirements(given: Sequence[str], packages: set[str]) -> list[str]:
    """Add to a list of requirements those of the packages that it lacks, with no upper bound."""
    listed = list(given)
    known = {canonicalize_name(Requirement(text).name) for text in listed}
    # spaCy would find thinc-shims itself, but give it an upper bound.
    for name in (
        x for package in sorted({"thinc_shims", *packages}) for x in distributions_of(package)
    ):
        if canonicalize_name(name) not in known:
            listed.append(f"{name}>={Version(metadata.version(name)).public}")
            known.add(canonicalize_name(name))
    return listed


def distributions_of(package: str) -> list[str]:
    """List the distribution that installs a package, if there is one."""
    if any(metadata.distributions(name=package)):
        return [metadata.metadata(package)["Name"]]
    # Other builds, such as tensorflow-cpu, have other names. Finding them reads every file list.
    return _providers().get(package, [])[:1]


def _list_again(reference: Callable[[], Any]) -> None:
    if (nlp := reference()) is not None:
        _add_requirements(nlp)


def packages_of(model: Model) -> Iterator[str]:
    """Yield the top-level packages behind the wrapped models."""
    for _, node in nodes(model):
        yield from getattr(node.attrs.get(PACKAGES), "obj", ())
    for _, _, shim in wrapped_models(model):
        yield from shim.backend.packages()
        if recipe := shim.backend.recipe():
            yield recipe["module"].partition(".")[0]
