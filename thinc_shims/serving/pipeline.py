"""Writing a pipeline in which each framework's model is replaced by its ONNX form."""

import json
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import spacy
import srsly
from spacy.pipeline.tok2vec import Tok2Vec
from spacy.tokens import Doc
from thinc.api import Config

from thinc_shims.checkpoint.pipelines import models_of
from thinc_shims.errors import ShimError, listed
from thinc_shims.exporting.atomic import resolved_target, staged_folder
from thinc_shims.interrupts import interruptible
from thinc_shims.tree import foreign_shims, wrapped_models

from .configs import float32_overrides, served_config
from .converting import Converter, Say
from .foreign import is_foreign
from .meta import MARK, describe_requirements, kept_requirements, served_meta
from .plan import Plan, make_plan, naming

# Each model is traced, checked and quantized on what these texts bring to it.
SAMPLES = (
    "On Monday, 3 May 2021, Maria Okafor flew from Lagos to Berlin. She didn't like the rain!",
    "Why does Acme Ltd. sell its tea for $4.50 a cup?",
    "thanks, see you at the café  tomorrow :)\n",
    "The committee has read all twelve reports. Two of them, both from the northern region, say "
    "that the old bridge should be closed before the winter. Nobody expects a decision this year.",
    "Yes",
)

# The export cuts another package's windows anew, which only a text of several windows can check.
LONG_SAMPLE = " ".join(SAMPLES * 3)

_CREDITS = ("LICENSE", "LICENSES_SOURCES")


def check_target(path: Path) -> Path:
    """Resolve the folder of an export. Only an earlier export is ever replaced."""
    target = resolved_target(path)
    if target.is_file():
        raise ShimError(f"Can't export to {str(path)!r}: it is a file, and a pipeline is a folder.")
    held = {each.name for each in target.iterdir()} if target.is_dir() else set()
    if others := sorted(held - _files_of_export(target)):
        raise ShimError(
            f"Can't export to {str(path)!r}: it holds {listed(others)}, which replacing the folder "
            "would delete. Name a new folder, or one that holds only an earlier export."
        )
    return target


def _files_of_export(folder: Path) -> set[str]:
    try:
        meta = json.loads((folder / "meta.json").read_bytes())
        own = {"config.cfg", "meta.json", "tokenizer", "vocab", *_CREDITS, *meta["components"]}
        return own if MARK in meta else set()
    except (OSError, ValueError, KeyError, TypeError):
        return set()


def export_pipeline(source: str, target: Path, int8: bool, texts: Sequence[str], say: Say) -> None:
    """Export the pipeline that `spacy.load` finds by this name. `texts` are further samples."""
    say(f"Loading {source}")
    nlp = spacy.load(source)
    if overrides := float32_overrides(nlp.config):
        nlp = spacy.load(source, config=overrides)
    plan, kept = make_plan(nlp), kept_requirements(nlp)
    config = served_config(nlp, plan)
    _check_slots(config)
    if not (any(plan) or any(any(wrapped_models(x)) for x in models_of(nlp).values())):
        raise ShimError("The pipeline holds no framework's model, so it can be served as it is.")
    notes = list(_notes(nlp, plan))
    converter = Converter(nlp, (*SAMPLES, LONG_SAMPLE) if any(plan) else SAMPLES, int8, say, texts)
    encoders = converter.convert(plan)
    meta = served_meta(nlp, plan, kept, converter.packages, int8)
    notes.append(describe_requirements(nlp.meta.get("requirements", ()), meta["requirements"]))
    with staged_folder(target) as folder:
        with interruptible():
            nlp.to_disk(folder, exclude=[*plan.shared, *plan.dropped])
            for name, model in encoders.items():
                Tok2Vec(nlp.vocab, model, name).to_disk(folder / name, exclude=["vocab"])
            config.to_disk(folder / "config.cfg", interpolate=False)
            srsly.write_json(folder / "meta.json", meta)
            for path in (Path(nlp.path) / name for name in _CREDITS):
                if path.is_file():
                    shutil.copyfile(path, folder / path.name)
            del nlp, converter, encoders
            _check_runs(folder)
        check_target(target)  # A file may have been put there meanwhile.
    for note in notes:
        say(note)


def _check_slots(config: Config) -> None:
    """Refuse a config that would still make a framework's model when it is loaded."""
    blank = spacy.util.load_model_from_config(config.copy(), auto_fill=True)
    for name, model in models_of(blank).items():
        nodes = [node for _, node, _ in (*wrapped_models(model), *foreign_shims(model))]
        for node in (*nodes, *filter(is_foreign, model.walk())):
            with naming(name):
                raise ShimError(
                    f"its architecture makes the layer {node.name!r} in code, so loading would "
                    "need that framework. Name the model in the config, in a block of "
                    "thinc_shims.Wrapper.v1 or thinc_shims.TokenEncoder.v1."
                )


def _check_runs(folder: Path) -> None:
    served = spacy.load(folder)
    docs = [served.make_doc(text) for text in SAMPLES]
    for name, component in served.components:
        try:
            docs = list(map(component, docs))
        except Exception as error:
            why = ", which has no Doc._.trf_data" * Doc.has_extension("trf_data")
            with naming(name):
                raise ShimError(f"it fails in the export{why}. {error!r}") from error


def _notes(nlp: Any, plan: Plan) -> Iterator[str]:
    """Say what the export lacks."""
    for name in (*plan.shared, *plan.dropped):
        instead = "Its token vectors are in Doc.tensor." if name in plan.shared else "It is gone."
        yield f"{name}: the export doesn't set Doc._.trf_data. {instead}"
        setter = nlp.get_pipe_config(name).get("set_extra_annotations", {})
        function = setter.get("@annotation_setters")
        if function is not None and "null_annotation_setter" not in function:
            yield f"{name}: the export doesn't call {function}, so it lacks those annotations."
    for name, uses in plan.inline.items():
        if any(use.encoder in models_of(nlp).values() for use in uses):
            yield f"{name}: it has a copy of the encoder, since Doc.tensor holds other vectors."
