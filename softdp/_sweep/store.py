"""A sweep on disk: a Zarr group that xarray opens, with one Zarr chunk for each solved chunk.

Zarr writes each file under a temporary name and renames it. The group appears in one rename too,
and a chunk counts as finished once its `status`, which is written last, is there.
"""

import errno
import json
import shutil
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr
import zarr
from zarr.codecs import Crc32cCodec

from softdp._sweep.grid import PENDING, Grid, Region

VERSION = 1


def prepare(
    path: Path, grid: Grid, chunk: tuple[int, ...], attrs: dict[str, Any], identity: dict[str, str]
) -> tuple[tuple[int, ...], list[list[int]]]:
    """Create the store or check the one there. Gives its chunk shape and its finished chunks."""
    if not path.exists() or (path.is_dir() and not any(path.iterdir())):
        attrs = {**attrs, "softdp_store": VERSION, "fingerprint": json.dumps(identity)}
        _create(path, grid, chunk, attrs)
    group = _open(path)
    theirs = json.loads(group.attrs["fingerprint"])
    if other := [name for name in identity if theirs.get(name) != identity[name]]:
        raise ValueError(
            f"{path} holds a sweep with another {' and '.join(other)}, and was left as it is. "
            "Choose another path, or delete it."
        )
    status = group["status"]
    corners = status[tuple(slice(None, None, step) for step in status.chunks)]
    return status.chunks, (np.argwhere(corners != PENDING) * status.chunks).tolist()


def write(path: Path, region: Region, results: dict[str, np.ndarray]) -> None:
    for name in sorted(results, key="status".__eq__):
        zarr.open_array(path / name, mode="r+")[region] = results[name]


def read(path: Path) -> xr.Dataset:
    """The dataset in a store. Its numbers stay on disk until they are used."""
    _open(path)
    dataset = xr.open_dataset(path, engine="zarr", consolidated=False, cache=False)
    text = [name for name, x in dataset.coords.items() if x.dtype.kind not in "biuf"]
    return dataset.assign_coords({name: dataset[name].values.astype(object) for name in text})


def _open(path: Path) -> Any:
    try:
        group = zarr.open_group(path, mode="r", zarr_format=3)
        version = group.attrs["softdp_store"]
    except (ValueError, KeyError, FileNotFoundError, NotADirectoryError):
        raise ValueError(f"{path} is not the store of a sweep, and was left as it is") from None
    if version != VERSION:
        raise ValueError(f"{path} has store format {version}; upgrade softdp to read it")
    return group


def _create(path: Path, grid: Grid, chunk: tuple[int, ...], attrs: dict[str, Any]) -> None:
    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    needed, free = grid.nbytes(), shutil.disk_usage(path.parent).free
    if needed > free:
        sizes = f"{needed / 2**20:,.1f} MiB, and the disk has {free / 2**20:,.1f} MiB free"
        raise OSError(errno.ENOSPC, f"the store needs {sizes}", str(path))
    with tempfile.TemporaryDirectory(prefix=f".{path.name}.", dir=path.parent) as scratch:
        draft = Path(scratch, "store")
        group = zarr.create_group(draft, zarr_format=3, attributes=attrs)
        for name, labels in grid.coords().items():
            dtype = str if labels.dtype == object else labels.dtype
            array = group.create_array(
                name, shape=labels.shape, dtype=dtype, dimension_names=[name]
            )
            array[:] = labels
        for name, x in grid.variables().items():
            group.create_array(
                name,
                shape=x.shape,
                dtype=x.dtype,
                chunks=chunk + x.shape[len(chunk) :],
                compressors=Crc32cCodec(),  # values hardly compress, so they only get a checksum
                fill_value=x.fill,
                dimension_names=x.dims,
                attributes=x.attrs,
            )
        draft.replace(path)
