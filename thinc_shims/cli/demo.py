"""Train a PyTorch network, a Keras network and a Thinc softmax together on handwritten digits."""

import argparse
import os

from thinc_shims.errors import MissingFrameworkError, ShimError

from .arguments import path, positive


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--epochs", type=positive, default=30, help="passes over the data (30)")
    parser.add_argument("--seed", type=int, default=0, help="for the weights and the batches (0)")
    parser.add_argument(
        "--export", metavar="DIR", type=path, help="write a SavedModel and an ONNX file there"
    )


def run(args: argparse.Namespace) -> int:
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    try:
        from . import digits
    except ModuleNotFoundError as error:
        raise MissingFrameworkError(
            f'The demo needs {error.name}. Run: pip install "thinc-shims[demo]"'
        ) from error
    except ValueError as error:
        raise ShimError(f"Keras can't start: {error}. Check KERAS_BACKEND.") from error
    return digits.run(args.epochs, args.seed, args.export)
