"""Each axis of a store is a folder, so its name must suit Zarr and every common file system."""

import re
import unicodedata

from softdp._sweep.grid import Grid

LONGEST = 255  # bytes in the name of a file
UNFIT = re.compile(
    r"""[/\\<>:"|?*]                        # separators, and what Windows forbids
    | ^\. | ^__ | ^zarr\.json$              # reserved by Zarr, which also covers . and ..
    | ^$ | [.\ ]$                           # nothing, and endings that Windows drops
    | ^lost\+found$                         # at the root of a file system
    """,
    re.VERBOSE,
)


def require_storable(grid: Grid) -> None:
    """Refuse an axis whose folder could not be made, or could be that of another array."""
    taken = {name: name for name in (*grid.variables(), *grid.coords()) if name not in grid.axes}
    for name in grid.axes:
        folded = unicodedata.normalize("NFC", name).casefold()
        if UNFIT.search(folded) or not name.isprintable() or len(name.encode()) > LONGEST:
            problem = "Zarr or a file system cannot use it as the name of a folder"
        elif (other := taken.setdefault(folded, name)) != name:
            problem = f"some file systems cannot tell it from {other!r}"
        else:
            continue
        raise ValueError(f"a store cannot hold the axis {name!r}: {problem}. Rename that argument.")
