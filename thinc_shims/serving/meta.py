"""The meta of an exported pipeline, whose requirements name no framework."""

import copy
from collections.abc import Iterable
from typing import Any

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from thinc_shims import __version__
from thinc_shims.checkpoint.pipelines import models_of
from thinc_shims.spacy.requirements import distributions_of, packages_of, with_requirements

from .foreign import CURATED, HUGGING_FACE
from .plan import Plan

MARK = "thinc_shims_export"
"""The key that tells an export from other pipelines."""

# Besides those of the wrapped models, the result needs none of these.
_FRAMEWORKS = {HUGGING_FACE, CURATED, "curated_transformers", "spacy_alignments", "transformers"}
_FRAMEWORKS |= {"peft", "torch", "tensorflow", "keras", "jax", "jaxlib", "flax", "paddlepaddle"}


def kept_requirements(nlp: Any) -> list[str]:
    """List those requirements of a live pipeline that have nothing to do with its models."""
    packages = {x for model in models_of(nlp).values() for x in packages_of(model)}
    names = {*_FRAMEWORKS, "thinc_shims", *(x for each in packages for x in distributions_of(each))}
    gone = set(map(canonicalize_name, names))
    listed = nlp.meta.get("requirements", ())
    return [text for text in listed if _name_of(text) not in gone]


def describe_requirements(live: Iterable[str], served: Iterable[str]) -> str:
    """Say what an export requires, and which requirements of the live pipeline it has lost."""
    before, after = ({_name_of(text): text for text in each} for each in (live, served))
    text = f"It needs {', '.join(after.values())}."
    if dropped := [name for name in before if name not in after]:
        text += f" It no longer lists {', '.join(dropped)}. Add any that your own code uses."
    return text


def _name_of(requirement: str) -> str:
    return canonicalize_name(Requirement(requirement).name)


def served_meta(
    nlp: Any, plan: Plan, kept: list[str], tokenizers: Iterable[str], int8: bool
) -> dict[str, Any]:
    """Return the meta of a pipeline whose models have been converted."""
    meta = copy.deepcopy(nlp.meta)
    own = (x for model in models_of(nlp).values() for x in packages_of(model))
    meta["requirements"] = with_requirements(kept, {"onnx", "onnxruntime", *tokenizers, *own})
    # The extra bounds what must be bounded, so a later release can lift that for old exports too.
    meta["requirements"].append(f"thinc-shims[serve]>={__version__}")
    meta[MARK] = {"int8": int8}
    for key in ("pipeline", "components", "disabled"):
        meta[key] = [name for name in meta[key] if name not in plan.dropped]
    for name in plan.dropped:
        meta["labels"].pop(name, None)
    return meta
