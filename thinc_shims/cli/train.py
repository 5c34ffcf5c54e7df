"""Train a spaCy pipeline as `spacy train` does, with checkpoints, and on several ranks."""

import argparse
from pathlib import Path

from ..errors import MissingFrameworkError
from .demo import _positive


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.allow_abbrev = False
    parser.epilog = "After the config, --section.key VALUE overrides one of its settings."
    parser.set_defaults(overrides=[])
    add = parser.add_argument
    add("config", type=_path, help="the config file, or - for standard input")
    add("-o", "--output", "--output-path", type=_path, help="folder for pipelines and checkpoints")
    add("-c", "--code", type=_path, help="a Python file to import, for its registered functions")
    add("-V", "-VV", "--verbose", action="store_true", help="show spaCy's debugging messages")
    add("-g", "--gpu-id", type=int, default=-1, help="GPU, or -1 for the CPU; LOCAL_RANK is added")
    add("--resume", action="store_true", help="go on from the last checkpoint, if there is one")
    add("--checkpoint-every", type=_positive, metavar="STEPS", help="(training.eval_frequency)")
    add("--keep-checkpoints", type=_positive, default=2, metavar="N", help="the last N stay (2)")
    add("--timeout", type=_positive, default=600, metavar="SECONDS", help="for a silent rank (600)")


def run(args: argparse.Namespace) -> int:
    try:
        from ..spacy import command
    except ModuleNotFoundError as error:
        raise MissingFrameworkError(
            f'Training a pipeline needs {error.name}. Run: pip install "thinc-shims[spacy]"'
        ) from error
    return command.train(args)


def _path(text: str) -> Path:
    return Path(text).expanduser()
