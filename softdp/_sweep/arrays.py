"""This module makes the Zarr arrays of a store, and finds which of their chunks are sound.

Zarr and xarray take a path that holds `#`, `?`, `;` or `::` for a URL, so they are only ever given
a `LocalStore`.
"""

import dataclasses
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import google_crc32c
import numpy as np
import zarr
from zarr.codecs import Crc32cCodec
from zarr.storage import LocalStore

from softdp._core.status import Status
from softdp._sweep.grid import PENDING, Grid, Region, Variable

type Index = tuple[int, ...]  # of a chunk, along each axis of the grid

CHECKSUM_BYTES = 4
# What Zarr and its codecs raise for a file that is missing, cut short or garbled.
DAMAGE = (FileNotFoundError, ValueError, KeyError, TypeError, RuntimeError)
# Zarr leaves out a chunk that is all fill value unless told not to, and it would then look lost.
WRITE_ALL: Any = {"write_empty_chunks": True}


@dataclasses.dataclass(frozen=True)
class Chunks:
    """The chunk files of a store's variables."""

    path: Path
    shape: tuple[int, ...]  # of the grid
    chunk: tuple[int, ...]
    cores: dict[str, tuple[tuple[int, ...], np.dtype]]  # each variable's further axes, and type

    @classmethod
    def of(
        cls, path: Path, shape: Index, chunk: Index, variables: Mapping[str, Variable | zarr.Array]
    ) -> "Chunks":
        cores = {name: (x.shape[len(shape) :], x.dtype) for name, x in variables.items()}
        return cls(path, shape, chunk, cores)

    @property
    def counts(self) -> tuple[int, ...]:
        return tuple(-(-size // step) for size, step in zip(self.shape, self.chunk, strict=True))

    def index(self, region: Region) -> Index:
        return tuple(part.start // step for part, step in zip(region, self.chunk, strict=True))

    def file(self, name: str, index: Index) -> Path:
        return self.path.joinpath(name, "c", *map(str, index), *"0" * len(self.cores[name][0]))

    def read(self, name: str, index: Index) -> np.ndarray | None:
        """A variable's lanes in one chunk, or None if the file is missing or damaged.

        Reading the file directly tells a lost chunk from one of fill values, which Zarr does not.
        """
        core, dtype = self.cores[name]
        try:
            data = np.fromfile(self.file(name, index), np.uint8)
        except FileNotFoundError:
            return None
        body, checksum = data[:-CHECKSUM_BYTES], data[-CHECKSUM_BYTES:]
        if body.size != math.prod(self.chunk + core) * dtype.itemsize:
            return None
        if google_crc32c.value(body) != int.from_bytes(checksum.tobytes(), "little"):
            return None
        sizes = zip(index, self.chunk, self.shape, strict=True)
        lanes = tuple(slice(size - i * step) for i, step, size in sizes)
        return body.view(dtype.newbyteorder("<")).reshape(self.chunk + core)[lanes]

    def is_finished(self, index: Index) -> bool:
        """Whether every variable of a chunk is there and passes its checksum."""
        status = self.read("status", index)
        if status is None or (status == PENDING).any():
            return False
        names = set(self.cores) - {"status"}
        if not np.isin(status, (Status.CONVERGED, Status.PRECISION_LIMIT)).any():
            # Release 0.1 wrote no file for the variables that are NaN in every lane.
            absent = {name for name in names if not self.file(name, index).exists()}
            names -= absent - {"error_bound", "iterations"}
        return all(self.read(name, index) is not None for name in names)

    def finished(self, known: np.ndarray | None = None) -> np.ndarray:
        """A flag for each chunk. Those that are `known` to be finished are not read again."""
        flags = np.zeros(self.counts, bool) if known is None else known.copy()
        for index in np.ndindex(self.counts):
            flags[index] = flags[index] or self.is_finished(index)
        return flags

    def write(self, region: Region, results: dict[str, np.ndarray]) -> None:
        """Replace a chunk. Its `status` goes first and comes back last."""
        names = sorted(results, key="status".__eq__)
        for name in reversed(names):
            self.file(name, self.index(region)).unlink(missing_ok=True)
        for name in names:
            array = zarr.open_array(LocalStore(self.path / name), mode="r+")
            array.with_config(WRITE_ALL)[region] = results[name]


def opened(path: Path, name: str) -> zarr.Array | None:
    """An array, or None if its description is missing or damaged."""
    try:
        return zarr.open_array(LocalStore(path / name, read_only=True), mode="r", zarr_format=3)
    except DAMAGE:
        return None


def dims(array: zarr.Array) -> tuple[str, ...]:
    return getattr(array.metadata, "dimension_names", None) or ()


def labels(path: Path, name: str, *, appended: bool = False) -> np.ndarray | None:
    """The labels of an axis, or None if they are missing or damaged.

    The store is `appended` if an earlier release began it, and xarray has since written to it.
    """
    if (array := opened(path, name)) is None:
        return None
    try:
        if array.nchunks_initialized == array.nchunks or _all_zero(path, name, array, appended):
            return np.asarray(array[:])
    except DAMAGE:
        pass
    return None


def _all_zero(path: Path, name: str, array: zarr.Array, appended: bool) -> bool:
    """Whether labels have no file because they are all 0, as release 0.1 and xarray leave them.

    That release wrote labels without a checksum. Several labels of 0 all have the same lanes.
    """
    if not appended and (Crc32cCodec() in array.compressors or (path / name / "c").exists()):
        return False
    if array.size == 1:
        return True
    if (start := opened(path, "start_value")) is None or name not in dims(start):
        return False
    lanes = np.moveaxis(np.asarray(start[:]), dims(start).index(name), 0)
    return bool((np.isclose(lanes, lanes[0]) | np.isnan(lanes)).all() & np.isfinite(lanes).any())


def same_labels(ours: np.ndarray, theirs: np.ndarray) -> bool:
    numbers = ours.dtype.kind == theirs.dtype.kind == "f"
    return np.array_equal(ours, theirs if numbers else theirs.astype(object), equal_nan=numbers)


def unsound(path: Path, grid: Grid, chunk: Index) -> list[str]:
    """The axes and variables that have yet to be described, or whose description is damaged."""
    names = [
        name
        for name, given in grid.coords().items()
        if (theirs := labels(path, name)) is None or not same_labels(given, theirs)
    ]
    for name, x in grid.variables().items():
        array = opened(path, name)
        ours = x.shape, x.dtype, chunk + x.shape[len(chunk) :], x.dims
        if array is None or ours != (array.shape, array.dtype, array.chunks, dims(array)):
            names.append(name)
    return names


def describe(path: Path, grid: Grid, chunk: Index, names: list[str]) -> None:
    """Create these axes and variables. The chunks that a variable already has are kept."""
    coords, variables = grid.coords(), grid.variables()
    for name in names:
        (path / name / "zarr.json").unlink(missing_ok=True)
        store = LocalStore(path / name)
        if name in coords:
            values = coords[name]
            # When xarray adds a variable, it deletes the file of labels that are all fill value.
            fill = None if values[0] else "?" if values.dtype == object else values.dtype.type(1)
            zarr.create_array(
                store,
                shape=values.shape,
                dtype=str if values.dtype == object else values.dtype,
                chunks=values.shape,
                compressors=Crc32cCodec(),
                fill_value=fill,
                dimension_names=[name],
                config=WRITE_ALL,
                overwrite=True,
            )[:] = values
        else:
            x = variables[name]
            zarr.create_array(
                store,
                shape=x.shape,
                dtype=x.dtype,
                chunks=chunk + x.shape[len(chunk) :],
                compressors=Crc32cCodec(),  # values hardly compress, so they only get a checksum
                fill_value=x.fill,
                dimension_names=x.dims,
                attributes=x.attrs,
            )
