"""This module writes a file whole, and never over another one unless it is asked to."""

import contextlib
import filecmp
import os
import shutil
import stat
import tempfile
from collections.abc import Callable
from pathlib import Path

ACCESS_LIST = "system.posix_acl_access"  # the extended attribute in which Linux keeps an ACL


def require_free(path: Path, overwrite: bool) -> None:
    """Raise unless a file may be written here."""
    if not path.parent.is_dir():
        raise FileNotFoundError(f"there is no folder {path.parent}")
    if os.path.lexists(path) and not overwrite:
        raise FileExistsError(f"{path} exists; to replace it, pass overwrite=True or --overwrite")
    if path.exists() and not path.is_file():
        raise FileExistsError(f"{path} is a folder, a pipe or a device, so no file can replace it")


def write_file(
    path: Path, write: Callable[[Path], object], overwrite: bool, keep_equal: bool = False
) -> None:
    """Have `write` fill a draft of the same name, then move that into place.

    The draft lies in a folder that only its owner can enter, and leaves it with the permissions of
    the file that it replaces. With `keep_equal`, a file that already has the draft's bytes counts
    as written.
    """
    require_free(path, overwrite or keep_equal)
    with tempfile.TemporaryDirectory(prefix=".softdp.", dir=path.resolve().parent) as scratch:
        draft = Path(scratch, path.name)
        write(draft)
        if keep_equal and path.is_file() and filecmp.cmp(draft, path, shallow=False):
            return
        with draft.open("r+b") as file:
            os.fsync(file.fileno())
        require_free(path, overwrite)
        if path.exists():
            _copy_access(path, draft)
        draft.replace(path.resolve())


def _copy_access(old: Path, draft: Path) -> None:
    """Give the draft the old file's owner, group, mode, access list and extended attributes."""
    before, written = old.stat(), draft.stat()
    if hasattr(os, "chown"):
        for owner, group in ((-1, before.st_gid), (before.st_uid, -1)):
            with contextlib.suppress(OSError):  # only a member sets a group, and only root an owner
                os.chown(draft, owner, group)
    if hasattr(os, "removexattr"):
        with contextlib.suppress(OSError):  # there is a list only if the folder handed one down
            os.removexattr(draft, ACCESS_LIST)
    shutil.copystat(old, draft)
    os.utime(draft, ns=(written.st_atime_ns, written.st_mtime_ns))
    if draft.stat().st_gid != before.st_gid:  # another group gets no more than everyone else had
        mode = stat.S_IMODE(before.st_mode)
        draft.chmod(mode & (~stat.S_IRWXG | (mode & stat.S_IRWXO) << 3))
