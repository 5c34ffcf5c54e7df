"""Write a spaCy pipeline that runs on onnxruntime, with no framework installed."""

import argparse

from thinc_shims.errors import MissingFrameworkError

from .arguments import path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("pipeline", help="a trained pipeline's folder, or the name of an installed one")
    add("output", type=path, help="the folder to write")
    add("--int8", action="store_true", help="quantize: a quarter of the size, and faster")
    add("--check", type=path, metavar="DATA", help="a .spacy file on which to score both pipelines")
    add("-c", "--code", type=path, help="a Python file to import, for its registered functions")


def run(args: argparse.Namespace) -> int:
    try:
        from thinc_shims.serving import command
    except ModuleNotFoundError as error:
        raise MissingFrameworkError(
            f'Exporting a pipeline needs {error.name}. Run: pip install "thinc-shims[serve,export]"'
        ) from error
    return command.export(args)
