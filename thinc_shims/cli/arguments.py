"""The types of the commands' arguments."""

import argparse
from pathlib import Path


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of 1 or more")
    return int(text)


def path(text: str) -> Path:
    """Parse a path, and expand the tilde that the shell leaves in `--output=~/run`."""
    return Path(text).expanduser()
