"""Atomic writes, and a file over a buffer."""

import errno
import io
import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

_TEMPORARY = ".thinc-shims.tmp"


@contextmanager
def atomic_write(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """Yield a new file that takes the place of `path` only once it is whole and on the disk."""
    target = Path(os.path.realpath(path))
    if target.exists() and not (target.is_file() or target.is_dir()):
        raise OSError(f"Can't save to {os.fspath(path)!r}: it is a device, pipe or socket.")
    temporary = _beside(target)
    try:
        with temporary.open("xb") as stream:
            yield stream
            stream.flush()
            os.fsync(stream.fileno())
        temporary.replace(target)
        _sync(target.parent)
    except OSError as error:
        if error.errno is not None and error.filename in (None, str(temporary)):
            raise OSError(error.errno, error.strerror, os.fspath(path)) from None
        raise
    finally:
        if os.path.exists(temporary):
            temporary.unlink()


@contextmanager
def atomic_folder(target: Path) -> Iterator[Path]:
    """Yield a new folder that takes the place of `target` only once it is whole and on the disk.

    That takes two renames, between which a kill leaves it as a leftover.
    """
    new, old = _beside(target), _beside(target)
    try:
        new.mkdir()
        yield new
        for file in filter(Path.is_file, new.rglob("*")):
            with file.open("r+b") as stream:
                os.fsync(stream.fileno())
        if target.exists():
            target.rename(old)
        new.rename(target)
        _sync(target.parent)
    finally:
        if old.exists() and not target.exists():
            old.rename(target)
        for folder in (new, old):
            shutil.rmtree(folder, ignore_errors=True)


def _beside(target: Path) -> Path:
    # `tempfile` would make it private to its owner, whatever the umask.
    return target.parent / f".{target.name[:32]}.{secrets.token_hex(8)}{_TEMPORARY}"


def leftovers(directory: Path, prefix: str) -> list[Path]:
    """List what killed processes left of the files whose names start with `prefix`."""
    return list(directory.glob(f".{prefix}*{_TEMPORARY}"))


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
