"""The files of spaCy's console logger, which by itself neither continues nor flushes them."""

import io
import json
import math
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from spacy.training.loggers import console_logger_v3

from thinc_shims.errors import ShimError


def take_log_files(logger: dict[str, Any], resume: bool) -> Iterator[Path]:
    """Take each `output_file` out of a logger's config, and yield its path.

    A new run leaves one that exists, so that spaCy says that it writes no log.
    """
    is_console = str(logger.get("@loggers")).startswith("spacy.ConsoleLogger.")
    if is_console and logger.get("output_file"):
        path = Path(logger["output_file"])
        if resume or not path.exists():
            logger["output_file"] = None
            yield path
    for block in logger.values():  # A ChainLogger holds others.
        if isinstance(block, dict):
            yield from take_log_files(block, resume)


class LogFile:
    """A file with one line of JSON for each evaluation."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def rewind(self, step: int, scores: Sequence[float]) -> bool:
        """Drop the lines after a checkpoint's step, which the run will write again.

        Returns False, and changes nothing, if the file is the log of another run.
        """
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with self.path.open("a+b") as file:
                file.seek(0)
                if (size := _size_up_to(file.readlines(), step, scores)) is not None:
                    file.truncate(size)
        except OSError as error:
            raise ShimError(f"Can't write the log {str(self.path)!r}: {error}") from error
        return size is not None

    def add(self, nlp: Any, info: dict[str, Any]) -> None:
        with tempfile.TemporaryDirectory() as folder:
            line, unseen = Path(folder, "line"), io.StringIO()
            log, close = console_logger_v3(None, False, line)(nlp, unseen, unseen)
            log(info)
            close()
            with self.path.open("ab") as file:
                file.write(line.read_bytes())


def _size_up_to(lines: list[bytes], step: int, scores: Sequence[float]) -> int | None:
    """Return the size of the lines up to a step, or None if they aren't this run's."""
    whole = [line for line in lines if line.endswith(b"\n")]  # A kill may cut the last one short.
    try:
        rows = [json.loads(line) for line in whole]
        count = sum(row["step"] <= step for row in rows)
        last = rows[count - 1]["score"] if count else math.nan
        is_ours = any(math.isclose(last, score, abs_tol=1e-6) for score in scores)
    except (ValueError, KeyError, TypeError):
        return None
    return sum(map(len, whole[:count])) if is_ours or not lines else None
