"""Telling `spacy package` which frameworks a pipeline needs."""

from collections.abc import Callable, Iterator
from importlib import metadata
from typing import Any

from packaging.requirements import Requirement
from packaging.version import Version
from thinc.model import Model

from thinc_shims.tree import wrapped_models


def requirements() -> Callable[[Any], Any]:
    """Return the `after_pipeline_creation` callback that lists the frameworks in the meta."""
    return _add_requirements


def _add_requirements(nlp: Any) -> Any:
    listed = list(nlp.meta.get("requirements", []))
    # spaCy finds thinc-shims itself, from the names in the config.
    known = {"thinc-shims", *(Requirement(text).name for text in listed)}
    providers = metadata.packages_distributions()
    for package in sorted(set(_packages(nlp))):
        names = providers.get(package, [])
        # Other builds, such as tensorflow-cpu, have other names.
        for name in [package] if package in names else names[:1]:
            if name not in known:
                version = Version(metadata.version(name))
                listed.append(f"{name}>={version.public},<{version.major}.{version.minor + 1}")
                known.add(name)
    nlp.meta["requirements"] = listed
    return nlp


def _packages(nlp: Any) -> Iterator[str]:
    """Yield the top-level packages behind the pipeline's wrapped models."""
    for _, component in nlp.components:
        model = getattr(component, "model", None)
        for _, _, shim in wrapped_models(model) if isinstance(model, Model) else ():
            yield from shim.backend.packages()
            if recipe := shim.backend.recipe():
                yield recipe["module"].partition(".")[0]
