"""A store is a Zarr group that xarray opens, with one Zarr chunk for each solved chunk.

The stamp is written first, in one rename, and says whose store this is. Everything else is made if
it is found missing or damaged, so creating, resuming and repairing are the same steps.
"""

import contextlib
import errno
import hashlib
import io
import json
import os
import shutil
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
import xarray as xr

from softdp._sweep import adoption, arrays, fingerprint, names, reading, revision
from softdp._sweep import stamp as stamps
from softdp._sweep.arrays import Chunks
from softdp._sweep.grid import Grid, Region
from softdp._sweep.lock import LEASE, LOCK, Lock

# These lie in an array's folder, because Zarr warns of any file in a group that it does not know.
PARITIES = Path("status", "softdp.parities")
DRAFT = Path("status", "softdp.draft")


class Sweep(NamedTuple):
    """The sweep that asks for a store."""

    grid: Grid
    tol: float | None
    attrs: dict[str, Any]
    settings: dict[str, str | None]
    models: dict[str, str]  # see `fingerprint.of_models`, which also gives the parities
    parities: IO[bytes]


class Progress(NamedTuple):
    """What a store holds. It is sent to the other hosts as JSON."""

    stamp: str
    chunk: tuple[int, ...]
    done: list[list[int]]  # the first index of each finished chunk


class _Survey(NamedTuple):
    stamp: str
    chunks: Chunks
    finished: np.ndarray
    signed: bool  # the fingerprint is of today's kind, and needs no repair

    def progress(self) -> Progress:
        done = np.argwhere(self.finished) * self.chunks.chunk
        return Progress(self.stamp, self.chunks.chunk, done.tolist())


@contextlib.contextmanager
def claimed(path: Path, sweep: Sweep, chunk: tuple[int, ...], lock: Lock) -> Iterator[Progress]:
    """Create the store or check the one there, and keep other writers waiting meanwhile.

    The lock is a file, so a store that is refused or has nothing left to do is not locked.
    """
    survey = None
    if _is_vacant(path):
        names.require_storable(sweep.grid)
        _require_room(path, sweep)
    else:
        survey = _survey(path, sweep)
        whole = survey.finished.all() and not arrays.unsound(path, sweep.grid, survey.chunks.chunk)
        if whole and (survey.signed or not os.access(path, os.W_OK)):
            yield survey.progress()
            return
    with lock.held():
        if _is_vacant(path):
            _sign(path, sweep, chunk)
        if survey is None or survey.stamp != stamps.stamp_of(path):
            survey = _survey(path, sweep)
        elif survey.signed:  # another process may have solved chunks while this one waited
            survey = survey._replace(finished=survey.chunks.finished(survey.finished))
        chunk = survey.chunks.chunk
        if not survey.signed:
            for index in np.argwhere(~survey.finished):
                survey.chunks.file("status", tuple(index)).unlink(missing_ok=True)
            _sign(path, sweep, chunk)
        arrays.describe(path, sweep.grid, chunk, arrays.unsound(path, sweep.grid, chunk))
        yield survey._replace(stamp=stamps.stamp_of(path)).progress()


def write(
    chunks: Chunks, stamp: str, lock: Lock, region: Region, results: dict[str, np.ndarray]
) -> None:
    stamps.require_stamp(chunks.path, stamp)
    lock.require()
    chunks.write(region, results)


def read(path: str | os.PathLike) -> xr.Dataset:
    """The dataset in a store. Lanes whose chunks are missing or damaged are NaN and pending."""
    path = Path(path).resolve()
    return reading.dataset(path, stamps.stamp_of(path), verified=False)


def lacks(path: Path, field: str) -> bool:
    """Whether there is a store here, which was made without this field."""
    path = path.expanduser()
    return not _is_vacant(path) and field not in stamps.fields_of(stamps.stamp_of(path))


def _is_vacant(path: Path) -> bool:
    """Whether a store may be made here: there is nothing, or only the first traces of one."""
    if not path.exists():  # asked first, since another process may be making the folder
        return True
    if not path.is_dir():
        return False
    found = set(os.listdir(path)) - {"lost+found"}  # which a new file system has at its root
    if found == {"status"} and (path / "status").is_dir():
        traces = LOCK.name, LEASE.name, PARITIES.name, DRAFT.name, ".filelock"  # the lock's own
        return all(name.startswith(traces) for name in os.listdir(path / "status"))
    return not found


def _require_room(path: Path, sweep: Sweep) -> None:
    needed = sweep.grid.nbytes() + sweep.parities.seek(0, os.SEEK_END)
    free = shutil.disk_usage(next(x for x in (path, *path.parents) if x.exists())).free
    if needed > free:
        sizes = f"{needed / 2**20:,.1f} MiB, and the disk has {free / 2**20:,.1f} MiB free"
        raise OSError(errno.ENOSPC, f"the store needs {sizes}", str(path))


def _survey(path: Path, sweep: Sweep) -> _Survey:
    """Refuse the store of another sweep, and find what this one has finished. Nothing changes."""
    stamp, grid = stamps.stamp_of(path), sweep.grid
    theirs = json.loads(stamp)
    other = [name for name, ours in sweep.settings.items() if theirs.get(name) != ours]
    if stamps.is_lost(stamp):
        return _unstamped(path, stamp, sweep)
    if "models" not in theirs:
        # Release 0.1 wrote this store, so only the entries in plain text can be compared.
        _refuse(path, [name for name in other if name != "grid"] or adoption.misfits(path, grid))
        chunks = Chunks.of(path, grid.shape, adoption.chunk_shape(path, grid), grid.variables())
        try:
            return _Survey(stamp, chunks, adoption.kept(chunks, grid, sweep.tol), signed=False)
        except adoption.AnotherModelError:
            _refuse(path, ["model"])
    _refuse(path, other)
    with (path / PARITIES).open("rb") if (path / PARITIES).exists() else io.BytesIO() as stored:
        signed = _checksum(stored) == theirs["parities"]
        if fingerprint.differences(sweep.models, theirs["models"]):
            stored.seek(0)
            rounded = fingerprint.of_models(grid, stored, follow=True)
            _refuse(path, fingerprint.differences(rounded, theirs["models"]))
    chunks = Chunks.of(path, grid.shape, tuple(theirs["chunk"]), grid.variables())
    finished = chunks.finished()
    if theirs.get("revision") == revision.REVISION:
        return _Survey(stamp, chunks, finished, signed and stamps.is_whole(path))
    if theirs.get("revision", 0) > revision.REVISION:
        raise ValueError(f"{path} holds the values of a later release; upgrade softdp to resume it")
    if change := revision.first_change(chunks, finished, grid, sweep.tol, everywhere=False):
        raise ValueError(
            f"{path} was begun by softdp 0.2, and its values would now differ: {change}. It was "
            "left as it is, and still opens. Choose another path, or delete it."
        )
    if os.access(path, os.W_OK):
        finished = revision.without_failures(chunks, finished)
    return _Survey(stamp, chunks, finished, signed=False)


def _unstamped(path: Path, stamp: str, sweep: Sweep) -> _Survey:
    """The survey of a store that has lost its attributes, and is known only by its arrays."""
    grid = sweep.grid
    _refuse(path, ["choice of fields"] * (tuple(stamps.fields_of(stamp)) != grid.fields))
    _refuse(path, adoption.misfits(path, grid))
    value = arrays.opened(path, "value")
    _refuse(path, ["precision"] * (value is not None and value.dtype != grid.first.dtype))
    chunks = Chunks.of(path, grid.shape, adoption.chunk_shape(path, grid), grid.variables())
    finished = chunks.finished()
    if change := revision.first_change(chunks, finished, grid, sweep.tol, everywhere=True):
        _refuse(path, [f"model or accuracy, or values that would now differ ({change})"])
    return _Survey(stamp, chunks, revision.without_failures(chunks, finished), signed=False)


def _refuse(path: Path, differences: list[str]) -> None:
    if differences:
        raise ValueError(
            f"{path} holds a sweep with another {' and '.join(differences)}, and was left as it "
            "is. Choose another path, or delete it."
        ) from None


def _checksum(file: Any) -> str:
    file.seek(0)
    return hashlib.file_digest(file, "sha256").hexdigest()


def _sign(path: Path, sweep: Sweep, chunk: tuple[int, ...]) -> None:
    """Mark the folder as this sweep's store. Attributes that it already has are kept."""
    group = path / "zarr.json"
    stamp = sweep.settings | {
        "models": sweep.models,
        "parities": _checksum(sweep.parities),
        "chunk": chunk,
        "revision": revision.REVISION,
        "id": uuid.uuid4().hex,
    }
    own = sweep.attrs | ({} if _is_vacant(path) else stamps.attributes(path))
    own |= {"softdp_store": reading.version_for(sweep.grid), "fingerprint": json.dumps(stamp)}
    root = {"zarr_format": 3, "node_type": "group"} | stamps.description(group)
    root["attributes"] = stamps.described(group) | own
    texts = {group: root, path / stamps.COPY: {"attributes": own}}
    files = {target: io.BytesIO(json.dumps(x, indent=2).encode()) for target, x in texts.items()}
    # Zarr does not flush its files, and these are the ones that a power cut must not empty.
    for target, source in [(path / PARITIES, sweep.parities), *files.items()]:
        source.seek(0)
        with (path / DRAFT).open("wb") as draft:
            shutil.copyfileobj(source, draft)
            draft.flush()
            os.fsync(draft.fileno())
        (path / DRAFT).replace(target)
