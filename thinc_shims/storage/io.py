"""Atomic writes, and a file over a buffer."""

import errno
import io
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

from thinc_shims.interrupts import guarded

from .permissions import copy_permissions, copy_permissions_inside, mode_of, set_mode
from .staging import Stage, clear_leftovers, create, is_staged, staging


@contextmanager
def atomic_write(path: str | os.PathLike[str], like: Path | None = None) -> Iterator[BinaryIO]:
    """Yield a new file that takes the place of `path` only once it is whole and on the disk.

    It has the permissions of the old file, or of `like`. Ctrl-C is held back, so a long write
    belongs in an `interruptible` block.
    """
    target = Path(os.path.realpath(path))
    if target.exists() and not (target.is_file() or target.is_dir()):
        raise OSError(f"Can't save to {os.fspath(path)!r}: it is a device, pipe or socket.")
    like = like or target
    with guarded(), _naming(path), staging(target) as stage:
        mode = mode_of(like)
        with create(stage.new, 0o666 if mode is None else mode & 0o600) as stream:
            copy_permissions(like, stage.new)
            yield stream
            stream.flush()
            os.fsync(stream.fileno())
        stage.new.replace(target)
        _sync(target.parent)


@contextmanager
def atomic_folder(path: Path) -> Iterator[Path]:
    """Yield a new folder that takes the place of `path` as a file of `atomic_write` does.

    That takes two renames. If a kill comes between them, the next save puts the old folder back.
    """
    target = Path(os.path.realpath(path))
    with guarded(), _naming(path), staging(target) as stage:
        stage.new.mkdir()
        if target.exists():  # Its files get their permissions only at the end.
            set_mode(stage.new, (mode_of(stage.new) or 0) & ~0o077)
        yield stage.new
        for path in [*stage.new.rglob("*"), stage.new]:
            if path.is_dir():
                _sync(path)
            elif path.is_file():
                with path.open("r+b") as stream:
                    os.fsync(stream.fileno())
        _swap(stage, target)
        _sync(target.parent)
        clear_leftovers(target)


def _swap(stage: Stage, target: Path) -> None:
    while True:
        with suppress(FileNotFoundError):
            if target.is_dir():
                copy_permissions_inside(target, stage.new)
                copy_permissions(target, stage.new)
            target.rename(stage.old)
        try:
            stage.new.rename(target)
            return
        except OSError as error:
            if error.errno not in (errno.ENOTEMPTY, errno.EEXIST):
                raise
        stage.discard_old()  # Another save has come between the two renames.


@contextmanager
def _naming(path: str | os.PathLike[str]) -> Iterator[None]:
    """Name the user's path in an error, and not a hidden one."""
    try:
        yield
    except OSError as error:
        if error.errno is not None and (error.filename is None or is_staged(error.filename)):
            raise OSError(error.errno, error.strerror, os.fspath(path)) from None
        raise


def _sync(directory: Path) -> None:
    """Put a rename on the disk, before the caller removes the files that the new one replaces."""
    try:
        descriptor = os.open(directory, os.O_RDONLY)
    except PermissionError:  # Windows opens no folders, and some may be written but not read.
        return
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno != errno.EINVAL:  # Some network file systems don't sync folders.
            raise
    finally:
        os.close(descriptor)


class ViewReader(io.RawIOBase):
    """A file over a buffer. `BytesIO` would copy any buffer that is not `bytes`."""

    def __init__(self, view: memoryview) -> None:
        self._view = view
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, len(self._view))[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        target = memoryview(buffer).cast("B")
        source = self._view[self._position : self._position + len(target)]
        target[: len(source)] = source
        self._position += len(source)
        return len(source)
