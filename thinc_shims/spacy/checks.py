"""Mistakes in a training command that spaCy would pass over, or meet only in the first step."""

import difflib
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import spacy.language
from spacy.util import dot_to_object, resolve_dot_names

from thinc_shims.errors import ShimError

_CORPORA = ("train_corpus", "dev_corpus")


def check_overrides(names: Iterable[str]) -> None:
    known = spacy.language.DEFAULT_CONFIG["training"]
    for name in names:
        section, setting, *_ = name.split(".")
        if section == "training" and setting not in known:
            near = difflib.get_close_matches(setting, known, 1)
            hint = f" Did you mean {near[0]}?" if near else ""
            raise ShimError(f"[training] has no setting {setting!r}.{hint}")


def check_settings(training: dict[str, Any]) -> None:
    for name in ("eval_frequency", "accumulate_gradient"):
        if training[name] < 1:
            raise ShimError(f"training.{name} must be 1 or more, not {training[name]}.")


def check_paths(config: Any) -> None:
    """Check the paths of the corpora that spaCy's own reader opens.

    `config` is not filled in yet.
    """
    config = spacy.language.DEFAULT_CONFIG.merge(config).interpolate()
    for name in (config["training"][each] for each in _CORPORA):
        try:
            corpus = dot_to_object(config, name)
        except KeyError:  # One reader may make all the corpora.
            continue
        if corpus.get("@readers") != "spacy.Corpus.v1":
            continue
        if (path := corpus.get("path")) is None:
            usual = name.rpartition(".")[2]
            raise ShimError(f"{name} has no path. Give one, as in --paths.{usual} {usual}.spacy")
        if not Path(path).exists():
            raise ShimError(f"{name} is to be read from {path!r}, which doesn't exist.")
        if Path(path).suffix != ".spacy" and not any(Path(path).rglob("*.spacy")):
            raise ShimError(
                f"{name} is to be read from {path!r}, which is no .spacy file and holds none. "
                "Make one with: python -m spacy convert"
            )


def check_dev_corpus(nlp: Any, config: Any) -> None:
    """Refuse a dev corpus that is empty or can't be read.

    Without examples every score would be zero, and the best model would be the first.
    """
    name = config["training"]["dev_corpus"]
    (corpus,) = resolve_dot_names(config, [name])
    try:
        is_empty = next(iter(corpus(nlp)), None) is None
    except ValueError as error:
        raise ShimError(f"Can't read {name}: {error}") from error
    if is_empty:
        raise ShimError(f"{name} has no examples, so no model could be scored.")
