"""Giving a new file or folder the permissions of the one that it replaces."""

import contextlib
import os
import stat
from pathlib import Path

_ACL = "system.posix_acl_access"


def mode_of(path: Path) -> int | None:
    """Return the permission bits, or None if there is nothing at `path`."""
    try:
        return stat.S_IMODE(path.stat().st_mode)
    except (FileNotFoundError, NotADirectoryError):
        return None


def copy_permissions(old: Path, new: Path) -> None:
    """Copy the mode and, as far as this user may, the owner, the group and the access list."""
    try:
        wanted = old.stat()
    except FileNotFoundError:  # Another save has just removed it.
        return
    mode = stat.S_IMODE(wanted.st_mode)
    if hasattr(os, "chown"):
        for owner in ((-1, wanted.st_gid), (wanted.st_uid, -1)):
            with contextlib.suppress(OSError):
                os.chown(new, *owner)
    if new.stat().st_gid != wanted.st_gid:
        mode &= ~stat.S_IRWXG | (mode & stat.S_IRWXO) << 3  # This group was among the others.
    elif hasattr(os, "setxattr"):
        with contextlib.suppress(OSError):
            os.removexattr(new, _ACL)  # It came from the folder's default.
        with contextlib.suppress(OSError):
            os.setxattr(new, _ACL, os.getxattr(old, _ACL))
    set_mode(new, mode)


def copy_permissions_inside(old: Path, new: Path) -> None:
    """Copy those of all that is in both folders. An added file is no more open than the old."""
    modes = [mode_of(path) or 0 for path in old.rglob("*") if path.is_file()]
    widest = 0o700 if modes else 0o777
    for mode in modes:
        widest |= mode
    for path in sorted(new.rglob("*"), reverse=True):
        before = old / path.relative_to(new)
        if path.is_symlink():
            continue
        if before.exists() and before.is_dir() == path.is_dir():
            copy_permissions(before, path)
        elif path.is_file():
            set_mode(path, (mode_of(path) or 0) & widest)


def set_mode(path: Path, mode: int) -> None:
    with contextlib.suppress(OSError):  # Some file systems, such as FAT, have no modes.
        path.chmod(mode)
