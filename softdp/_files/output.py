"""Writing a file whole, and never over another one unasked."""

import filecmp
import os
import tempfile
from collections.abc import Callable
from pathlib import Path


def require_free(path: Path, overwrite: bool) -> None:
    """Raise unless a file may be written here."""
    if not path.parent.is_dir():
        raise FileNotFoundError(f"there is no folder {path.parent}")
    if os.path.lexists(path) and not overwrite:
        raise FileExistsError(f"{path} exists; to replace it, pass overwrite=True or --overwrite")


def write_file(
    path: Path, write: Callable[[Path], object], overwrite: bool, keep_equal: bool = False
) -> None:
    """Have `write` fill a draft of the same name, then move that into place.

    With `keep_equal`, a file that already has the draft's bytes counts as written.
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
        draft.replace(path.resolve())
