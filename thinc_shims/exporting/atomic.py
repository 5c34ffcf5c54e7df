"""Putting an artifact in its place whole, or not at all."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

from thinc_shims.errors import ShimError
from thinc_shims.interrupts import guarded, interruptible
from thinc_shims.storage.io import atomic_folder, atomic_write

_SAVED_MODEL = {"saved_model.pb", "fingerprint.pb", "variables", "assets", "assets.extra"}


def resolved_target(path: str | os.PathLike[str]) -> Path:
    if not isinstance(path, str | os.PathLike) or not os.fspath(path):
        raise ShimError(f"The path must name a file or folder, but is {path!r}.")
    target = Path(os.path.realpath(os.path.expanduser(path)))
    nearest = next((folder for folder in target.parents if folder.exists()), target)
    if not nearest.is_dir():
        raise ShimError(f"Can't export to {str(target)!r}: {str(nearest)!r} is not a folder.")
    return target


def target_of(path: str | os.PathLike[str], is_folder: bool) -> Path:
    """Resolve the path of an export.

    A place where something else would be destroyed is refused before any work is done.
    """
    target = resolved_target(path)
    if not target.exists():
        return target
    if target.is_dir() != is_folder:
        why = "file, and a SavedModel is a folder" if is_folder else "folder, and ONNX is one file"
        raise ShimError(f"Can't export to {str(target)!r}: it is a {why}. Name another path.")
    if is_folder:
        held = {each.name for each in target.iterdir()}
        if others := sorted(held - _SAVED_MODEL if "saved_model.pb" in held else held):
            raise ShimError(
                f"Can't export to {str(target)!r}: it holds {others[0]!r}, which replacing the "
                "folder would delete. Name a new folder, or one that holds only a SavedModel."
            )
    return target


@contextlib.contextmanager
def _parents(target: Path) -> Iterator[None]:
    missing = [folder for folder in target.parents if not folder.exists()]
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        yield
    except BaseException:
        for folder in missing:
            with contextlib.suppress(OSError):  # Somebody else has put a file there.
                folder.rmdir()
        raise


def write_file(target: Path, data: bytes) -> None:
    with guarded(), _parents(target), atomic_write(target) as stream, interruptible():
        stream.write(data)


@contextlib.contextmanager
def staged_folder(target: Path) -> Iterator[Path]:
    """Yield the new folder. Ctrl-C is held back, except in an `interruptible` block."""
    with guarded(), _parents(target), atomic_folder(target) as folder:
        yield folder


@contextlib.contextmanager
def writing_folder(target: Path) -> Iterator[Path]:
    """Yield the folder in which to write a SavedModel, which then replaces `target`."""
    with staged_folder(target) as folder:
        yield folder
        target_of(target, True)  # A file may have been put there meanwhile.
