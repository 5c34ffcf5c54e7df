"""From the arguments of `thinc-shims train` to an initialized pipeline, as in `spacy train`."""

import argparse
import contextlib
import logging
import os
import re
import sys
from pathlib import Path

import click
import spacy
from spacy.cli._util import parse_config_overrides, setup_gpu, show_validation_error
from spacy.training.initialize import init_nlp
from wasabi import Printer

from thinc_shims.distributed.parallel import join
from thinc_shims.errors import ShimError

from .checks import check_overrides, check_paths
from .output import Output
from .ranks import Ranks
from .run import Run
from .user_code import import_user_code


def train(args: argparse.Namespace) -> int:
    if args.verbose:
        spacy.util.logger.setLevel(logging.DEBUG)
    run = None
    try:
        with contextlib.ExitStack() as stack:
            run = _prepare(args, stack)
            return run.train()
    except (ShimError, OSError):
        raise
    except Exception as error:
        # Before the first step, the fault is in the config or the data. spaCy numbers its own.
        if args.verbose or not (run is None or re.match(r"\W*\[E\d+\]", str(error))):
            raise
        what = "Can't set the run up from this config and data" if run is None else "The run failed"
        raise ShimError(
            f"{what}: {type(error).__name__}: {error}\nPass --verbose for the traceback."
        ) from error


def _prepare(args: argparse.Namespace, stack: contextlib.ExitStack) -> Run:
    try:
        overrides = parse_config_overrides(args.overrides)
    except click.NoSuchOption as error:
        raise ShimError(
            f"There is no option {error.option_name}. A setting of the config is given with its "
            "section, as in --training.max_steps 100."
        ) from None
    if str(args.config) != "-" and not args.config.is_file():
        raise ShimError(f"There is no config file {str(args.config)!r}.")
    if args.output is None and (args.resume or args.checkpoint_every or args.no_frozen):
        raise ShimError("Checkpoints are kept in the output folder. Name it with --output.")
    if args.allow_changes and not args.resume:
        raise ShimError("--allow-changes is for a run that is resumed. Add --resume.")
    check_overrides(overrides)
    import_user_code(args.code)
    ranks = Ranks(join(args.timeout))
    say = Printer(no_print=ranks.rank != 0)
    with show_validation_error(args.config):
        config = spacy.util.load_config_from_str(_text(args.config), overrides, interpolate=False)
        check_paths(config)
    output = Output(args.output if ranks.rank == 0 else None)
    stack.enter_context(output.opened(args.resume, say))
    gpu = args.gpu_id
    if gpu >= 0 and ranks.group is not None:
        gpu += int(os.environ.get("LOCAL_RANK", 0))
    setup_gpu(gpu, silent=ranks.rank != 0 or None)
    say.divider("Initializing pipeline")
    sourced = [name for name, x in config.get("components", {}).items() if _is_sourced(x)]
    with show_validation_error(args.config, hint_fill=False):
        nlp = init_nlp(config, use_gpu=gpu)
    say.good("Initialized pipeline")
    say.divider("Training pipeline")
    return Run(nlp, ranks, output, say, args, sourced)


def _is_sourced(component: object) -> bool:
    return isinstance(component, dict) and "source" in component and "factory" not in component


def _text(path: Path) -> str:
    try:
        text = sys.stdin.read() if str(path) == "-" else path.read_text("utf-8-sig")
    except UnicodeDecodeError as error:
        raise ShimError(f"The config {str(path)!r} is not UTF-8 text: {error}") from None
    if not text.strip():
        raise ShimError(f"The config {str(path)!r} is empty.")
    return text
