"""Train a spaCy pipeline as `spacy train` does, with checkpoints, and on several ranks."""

import argparse

from thinc_shims.errors import MissingFrameworkError

from .arguments import path, positive


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.allow_abbrev = False
    parser.epilog = "After the config, --section.key VALUE overrides one of its settings."
    parser.set_defaults(overrides=[])
    add = parser.add_argument
    add("config", type=path, help="the config file, or - for standard input")
    add("-o", "--output", "--output-path", type=path, help="the folder for the run's files")
    add("-c", "--code", type=path, help="a Python file to import, for its registered functions")
    add("-V", "-VV", "--verbose", action="store_true", help="show spaCy's debugging messages")
    add(
        "-g",
        "--gpu-id",
        type=int,
        default=-1,
        help="the GPU to train on, to which each rank adds its LOCAL_RANK (default: the CPU)",
    )
    add("--resume", action="store_true", help="go on from the last checkpoint, if there is one")
    add(
        "--allow-changes",
        action="store_true",
        help="resume although the config or the data has changed, and say what has",
    )
    add(
        "--checkpoint-every",
        type=positive,
        metavar="STEPS",
        help="the steps between checkpoints (default: training.eval_frequency)",
    )
    add(
        "--keep-checkpoints",
        type=positive,
        default=2,
        metavar="N",
        help="how many of the last checkpoints to keep (default: 2)",
    )
    add(
        "--no-frozen",
        action="store_true",
        help="keep checkpoints small: leave out the frozen weights that the config loads again",
    )
    add(
        "--timeout",
        type=positive,
        default=600,
        metavar="SECONDS",
        help="how long to wait for another rank (default: 600)",
    )


def run(args: argparse.Namespace) -> int:
    try:
        from thinc_shims.spacy import command
    except ModuleNotFoundError as error:
        raise MissingFrameworkError(
            f'Training a pipeline needs {error.name}. Run: pip install "thinc-shims[spacy]"'
        ) from error
    return command.train(args)
