"""From the arguments of `thinc-shims export` to the written pipeline."""

import argparse
import gc
from pathlib import Path

import spacy
from catalogue import RegistryError

from thinc_shims.errors import ShimError, printable
from thinc_shims.framework import missing_package
from thinc_shims.spacy.user_code import import_user_code

from . import scoring
from .pipeline import check_target, export_pipeline

# So many of the data's texts may serve as samples.
_SAMPLES = 50

_UNREGISTERED = "\nIf the pipeline uses functions of your own, name their file with --code."


def export(args: argparse.Namespace) -> int:
    target, source = check_target(args.output), _source(args.pipeline)
    if Path(source).is_dir() and target.is_relative_to(Path(source).resolve()):
        raise ShimError(f"Can't export into the pipeline's own folder, {source!r}. Name another.")
    texts = [] if args.check is None else scoring.read_texts(args.check)
    try:
        import_user_code(args.code)
        export_pipeline(source, target, args.int8, texts[:_SAMPLES], _say)
    except (ShimError, OSError):
        raise
    except ModuleNotFoundError as error:
        raise missing_package(error) from error
    except Exception as error:
        advice = _UNREGISTERED if _is_unregistered(error) else ""
        raise ShimError(
            f"Can't export {source!r}, and nothing was written. {type(error).__name__}: {error}"
            + advice
        ) from error
    _say(f"Wrote {args.output}, {scoring.megabytes(target):,.1f} MB.")
    if args.check is not None:
        _say(f"Scoring both pipelines on {len(texts):,} documents")
        gc.collect()
        columns = [scoring.measure(each, args.check) for each in (source, target)]
        for line in scoring.table(*columns):
            _say(line)
    return 0


def _is_unregistered(error: Exception) -> bool:
    """Tell whether spaCy lacks a registered function or, with E002, a component's factory."""
    return isinstance(error, RegistryError) or "[E002]" in str(error)


def _source(name: str) -> str:
    folder = Path(name).expanduser()
    if (folder / "config.cfg").is_file():
        return str(folder.resolve())
    if spacy.util.is_package(name):
        return name
    inside = [str(path.parent) for path in sorted(folder.glob("*/config.cfg"))]
    advice = f" Name one of those inside it, such as {inside[0]!r}." if inside else ""
    raise ShimError(f"{name!r} is no pipeline's folder, and no installed package.{advice}")


def _say(text: str) -> None:
    print(printable(text), flush=True)
