"""The hidden files of a save beside its target, and clearing those that a killed save left.

A save holds a lock on an empty file for as long as it runs. The system drops the lock when the
process ends, which tells a leftover from the files of a save in another thread or process.
"""

import contextlib
import os
import re
import secrets
import shutil
import sys
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO, NamedTuple

from .permissions import mode_of, set_mode

if sys.platform != "win32":
    # Importing `filelock` adds an audit hook, which slows every later call of `id` before 3.12.
    import fcntl

_SUFFIX = ".thinc-shims.tmp"
_NAME = re.compile(
    rf"(\..*\.[0-9a-f]{{16}})(?:\.new|\.old|\.trash)?{re.escape(_SUFFIX)}", re.DOTALL
)
_KEPT = 32  # Characters of the target's name, since a whole one may leave no room for more.


class Stage(NamedTuple):
    """The paths of one save."""

    lock: Path
    new: Path
    old: Path  # A folder that is being replaced lies here, whole, between two renames.
    trash: Path

    @classmethod
    def named(cls, directory: Path, stem: str) -> "Stage":
        return cls(
            *(directory / f"{stem}{role}{_SUFFIX}" for role in ("", ".new", ".old", ".trash"))
        )

    def clear(self, target: Path) -> None:
        """Remove the new artifact and the old one, but put the old one back if it is needed."""
        remove(self.new)
        if os.path.lexists(target):
            self.discard_old()
        elif os.path.lexists(self.old):
            self.old.rename(target)
        remove(self.trash)

    def discard_old(self) -> None:
        remove(self.trash)
        if os.path.lexists(self.old):
            self.old.rename(self.trash)  # What is half removed must never be put back.


@contextlib.contextmanager
def staging(target: Path) -> Iterator[Stage]:
    """Yield paths that no other save will use or clear, and clear them afterwards."""
    clear_leftovers(target)
    mode = mode_of(target)
    mode = 0o666 if mode is None else mode & 0o666 | 0o600
    while True:
        stage = Stage.named(target.parent, _prefix(target) + secrets.token_hex(4))
        try:
            with create(stage.lock, mode) as lock:
                # Another save may take it for a leftover in the moment before it is locked.
                if _try_lock(lock) is False or not stage.lock.exists():
                    continue
                try:
                    yield stage
                finally:
                    with contextlib.suppress(OSError):  # The next save tries again.
                        stage.clear(target)
                return
        finally:
            remove(stage.lock)


def create(path: Path, mode: int) -> BinaryIO:
    """Open a new file, which has no more than these permissions from its first moment."""
    return open(path, "xb", opener=lambda name, flags: os.open(name, flags, mode))


def is_staged(path: object) -> bool:
    return isinstance(path, str | Path) and str(path).endswith(_SUFFIX)


def clear_leftovers(target: Path, family: str | None = None) -> None:
    """Clear what killed saves of `target` left, or of any file whose name starts with `family`."""
    start = f".{target.name[:_KEPT]}." if family is None else f".{family}"
    try:
        names = [name for name in os.listdir(target.parent) if name.startswith(start)]
    except OSError:  # Some folders may be written but not read.
        return
    for stem in {found[1] for found in map(_NAME.fullmatch, names) if found}:
        stage = Stage.named(target.parent, stem)
        with contextlib.suppress(OSError):  # It is another user's, or has just been cleared.
            if stage.lock.is_dir():  # Earlier releases gave this name to both folders.
                if target.exists() and stem[:-16] == f".{target.name}.":
                    remove(stage.lock)
            elif stem.startswith(_prefix(target)) or not os.path.lexists(stage.old):
                _clear_if_abandoned(stage, target)


def _clear_if_abandoned(stage: Stage, target: Path) -> None:
    if not stage.lock.exists():
        stage.clear(target)
    elif sys.platform == "win32":
        stage.lock.unlink()  # Windows refuses while the save has it open.
        stage.clear(target)
    else:
        with stage.lock.open("r+b") as lock:
            if _try_lock(lock):
                stage.clear(target)
                stage.lock.unlink()


def _prefix(target: Path) -> str:
    return f".{target.name[:_KEPT]}.{zlib.crc32(os.fsencode(target.name)):08x}"


def _try_lock(file: BinaryIO) -> bool | None:
    """Lock a file until it is closed. The result is None where there are no such locks."""
    if sys.platform == "win32":
        return None
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    except OSError:
        return None
    return True


def remove(path: Path) -> None:
    """Remove a file, a link or a folder, as far as this user may."""
    with contextlib.suppress(OSError):
        if path.is_symlink() or not path.is_dir():
            path.unlink()
            return
        for folder, _, _ in os.walk(path):
            if not os.access(folder, os.W_OK):
                set_mode(Path(folder), 0o700)
        shutil.rmtree(path, ignore_errors=True)
