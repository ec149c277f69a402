"""A store opens as a dataset that reads on demand, and never shows numbers that are not its own."""

from collections.abc import AsyncIterator
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr
from zarr.storage import LocalStore

from softdp._regularisers.shannon import SHANNON
from softdp._sweep import arrays
from softdp._sweep.arrays import Chunks
from softdp._sweep.grid import Grid, variable_names
from softdp._sweep.stamp import attributes, fields_of, is_lost, require_stamp


def version_for(grid: Grid) -> int:
    """The oldest format that holds this sweep, so that as many releases as possible read it."""
    return 1 + ("returns" in grid.fields or "risk" in grid.axes or grid.regulariser != SHANNON)


def dataset(path: Path, stamp: str, *, verified: bool) -> xr.Dataset:
    """Unless the chunks were just `verified`, check them. The unsound ones read as not solved."""
    variables = {
        name: _required(path, name, arrays.opened(path, name))
        for name in variable_names(fields_of(stamp))
    }
    axes = dict.fromkeys(name for x in variables.values() for name in arrays.dims(x))
    labels = {
        name: _required(path, name, arrays.labels(path, name, appended=is_lost(stamp)))
        for name in axes
    }
    chunks = Chunks.of(path, variables["status"].shape, variables["status"].chunks, variables)
    finished = np.ones(chunks.counts, bool) if verified else chunks.finished()
    store: Any = _Snapshot(chunks, stamp, finished, list(variables))
    result = xr.open_dataset(store, engine="zarr", consolidated=False, cache=False, zarr_format=3)
    result.attrs |= attributes(path)
    require_stamp(path, stamp)
    return result.assign_coords(
        {name: x if x.dtype.kind in "biuf" else x.astype(object) for name, x in labels.items()}
    )


def _required[T](path: Path, name: str, found: T | None) -> T:
    if found is None:
        raise ValueError(f"{name} in {path} is missing or damaged; the same sweep will restore it")
    return found


class _Snapshot(LocalStore):
    """A store as it was when it was opened. Whatever has gone since then is an error."""

    def __init__(self, chunks: Chunks, stamp: str, finished: np.ndarray, names: list[str]) -> None:
        super().__init__(chunks.path, read_only=True)
        self._chunks, self._stamp, self._finished, self._names = chunks, stamp, finished, names

    async def list_dir(self, prefix: str) -> AsyncIterator[str]:
        """Only the sweep's variables, since the folder may hold others, such as lost+found."""
        for name in self._names if not prefix else ():
            yield name

    async def get(self, key: str, prototype: Any = None, byte_range: Any = None) -> Any:
        return self.get_sync(key, prototype=prototype, byte_range=byte_range)

    def get_sync(self, key: str, *, prototype: Any = None, byte_range: Any = None) -> Any:
        data = super().get_sync(key, prototype=prototype, byte_range=byte_range)
        name, *rest = key.split("/")
        if name not in self._chunks.cores or rest[:1] != ["c"]:
            return data
        require_stamp(self.root, self._stamp)  # after the read, so that it covers the read
        index = tuple(map(int, rest[1 : 1 + self._finished.ndim]))
        if not self._finished[index]:
            return None
        if data is None and not self._chunks.is_finished(index):
            raise OSError(f"{self.root / key} has gone; the same sweep will solve it again")
        return data
