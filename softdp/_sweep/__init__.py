"""`sweep` solves a labelled grid of models in chunks, on every device, and can be resumed."""

import contextlib
import functools
import json
import math
import os
import tempfile
import warnings
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np
import xarray as xr
from numpy.typing import ArrayLike
from tqdm import tqdm

from softdp._api.options import lane_options
from softdp._core.arrays import lenient
from softdp._core.checks import count
from softdp._core.memory import host_limit, require_memory
from softdp._core.status import Status
from softdp._core.version import __version__
from softdp._model.mdp import MDP
from softdp._regularisers.base import Regulariser
from softdp._regularisers.shannon import SHANNON
from softdp._sweep import fingerprint, hosts, reading
from softdp._sweep import store as disk
from softdp._sweep.arrays import Chunks
from softdp._sweep.chunks import chunk_shape, solve_chunk
from softdp._sweep.grid import PENDING, Axis, Grid, Region, untraced
from softdp._sweep.lock import Lock

PARITIES_IN_MEMORY = 2**24  # bytes; those of a larger fingerprint wait in a temporary file


@lenient
def sweep(
    model: MDP | Callable[..., MDP],
    *,
    alpha: ArrayLike,
    discount: ArrayLike | None = None,
    tol: float | None = None,
    fields: Iterable[str] = (),
    store: str | os.PathLike | None = None,
    max_iter: int | None = None,
    chunk: int | None = None,
    progress: bool | None = None,
    regulariser: Regulariser = SHANNON,
    risk: ArrayLike | None = None,
    **axes: Axis,
) -> xr.Dataset:
    """Solve every combination of temperatures, discounts and arguments of a model function.

    Each point of the grid is a lane. A list of values gives the result an axis, and a scalar gives
    none. :doc:`/topics/sweeps` explains the result, and :doc:`/topics/stores` the store.

    Args:
        model: An `MDP`, or a function that makes one from the keywords in `axes`. A batched `MDP`
            adds the axes `batch_0`, `batch_1` and so on. Every model needs the same states,
            actions, horizon and precision.
        alpha: A scalar or `[N]` temperatures ≥ 0, in any order. Zeros and repeats are allowed.
        discount: A scalar or `[N]` discounts, which replace that of the finished model. A model
            function that uses its `discount` for anything else, such as the rewards, is refused.
        tol: The error bound that every lane must reach. The default accuracy is that of `solve`.
        fields: Any of "q", "policy" and "returns". The last adds `start_return` and
            `start_entropy`, the discounted reward and entropy that the policy collects from
            `mdp.initial`, with `start_value = start_return + alpha * start_entropy`.
        store: A folder that receives each finished chunk of lanes, in the Zarr format. The same
            call resumes there, and the result is read from it on demand.
        max_iter: The most backups for a lane, as for `solve`.
        chunk: The most lanes to solve at once. By default it follows the device's memory.
        progress: Whether to show a bar. By default there is one on a terminal, once the sweep has
            taken a second.
        regulariser: The bonus that α multiplies, as for `solve`.
        risk: A scalar or `[N]` values of θ, as for `solve`. It cannot be combined with "returns".
        **axes: Numbers or strings, each a scalar or a list, which are passed to the model function
            one at a time. Use `functools.partial` to fix an argument that is an array.

    Returns:
        An `xarray.Dataset` with the axes `alpha`, `discount` and `risk`, followed by those in
        `axes`. It holds `start_value`, `mean_entropy`, `error_bound`, `iterations` and `status`
        for each lane, and `value` with a further axis `state`. `q` and `policy` also have the axis
        `action`. A lane that fails is NaN, keeps its `Status`, and is counted in a
        `RuntimeWarning`.

    Raises:
        ValueError: If the input is bad, or if `store` holds anything but this sweep, or values
            of an earlier release that would now differ. The folder is then left as it is.
        TooLargeError: If the result does not fit in memory and there is no store.
        OSError: If the store does not fit on its disk, or cannot be written.
        TypeError: Under `jit`, `vmap` or a derivative. Use `solve` there.

    Example:
        >>> import softdp
        >>> result = softdp.sweep(softdp.problems.forest, alpha=[0, 1, 10], fire=[0.1, 0.3])
        >>> result["value"].dims
        ('alpha', 'fire', 'state')
        >>> print(result["value"].sel(alpha=0, fire=0.1).values.round(1))
        [26.2 29.5 33.5]
    """
    untraced((model, alpha, discount, tol, max_iter, chunk, risk, axes))
    grid = Grid(model, alpha, discount, fields, axes, regulariser, risk)
    if tol is not None and np.ndim(tol):
        raise ValueError("tol must be one number")
    tol = None if tol is None else float(tol)
    max_iter = None if max_iter is None else count("max_iter", max_iter)
    lane_options(grid.first, 0.0, tol=tol, regulariser=regulariser, risk=grid.axes.get("risk", 0.0))
    most = None if chunk is None else count("chunk", chunk)
    shape = tuple(hosts.from_leader(lambda: chunk_shape(grid, store is not None, most)))
    attrs = {"softdp_version": __version__} | ({} if tol is None else {"tol": tol})
    attrs |= {} if regulariser == SHANNON else {"regulariser": type(regulariser).__name__}
    solved = functools.partial(_solved, grid, tol, max_iter, progress)
    if store is not None and "://" in str(store):
        raise ValueError(f"store must be a local or mounted folder, got {store}")

    with tempfile.SpooledTemporaryFile(PARITIES_IN_MEMORY) as parities:
        if store is not None or hosts.several():
            settings = fingerprint.settings(grid, tol, max_iter)
            models = fingerprint.of_models(grid, parities)
        if hosts.several():
            hosts.require_same(json.dumps([settings, models, store is None]))
        if store is None:
            dataset = _in_memory(grid, solved(shape, []), attrs)
        else:
            request = disk.Sweep(grid, tol, attrs, settings, models, parities)
            dataset = _on_disk(Path(store).expanduser().resolve(), request, shape, solved)
    dataset = dataset.isel(grid.selection)
    if failed := failures(dataset):
        warnings.warn(failed, RuntimeWarning, stacklevel=3)
    if "returns" in grid.fields and (unknown := _unknown_entropies(dataset)):
        cause = "the policy's episodes are endless, or too long for this precision"
        message = f"start_entropy is NaN in {unknown:,} lanes that converged: {cause}"
        warnings.warn(message, RuntimeWarning, stacklevel=3)
    return dataset


def _unknown_entropies(dataset: xr.Dataset) -> int:
    converged = dataset["status"].values == Status.CONVERGED
    return int((converged & np.isnan(dataset["start_entropy"].values)).sum())


def failures(dataset: xr.Dataset) -> str:
    """A sentence on the lanes that have not converged; empty if all have."""
    status = dataset["status"].compute()
    codes, counts = np.unique(status.values[status.values != 0], return_counts=True)
    if not counts.size:
        return ""
    names = ["PENDING" if code == PENDING else Status(code).name for code in codes]
    causes = ", ".join(f"{n:,} {name}" for n, name in zip(counts, names, strict=True))
    first = status[tuple(np.argwhere(status.values != 0)[0])]
    where = ", ".join(f"{name}={x.item()}" for name, x in first.coords.items())
    return f"{counts.sum():,} of {status.size:,} lanes failed ({causes}), the first at {where}"


def _solved(
    grid: Grid,
    tol: float | None,
    max_iter: int | None,
    progress: bool | None,
    chunk: tuple[int, ...],
    done: list[list[int]],
) -> Iterator[tuple[Region, dict[str, np.ndarray]]]:
    """Solve each chunk whose first index is not in `done`."""
    finished = set(map(tuple, done))
    lanes = np.minimum(chunk, np.subtract(grid.shape, np.reshape(done, (-1, len(chunk)))))
    with tqdm(
        total=math.prod(grid.shape),
        initial=int(lanes.prod(1).sum()),
        unit=" lanes",
        disable=True if jax.process_index() else None if progress is None else not progress,
        delay=0 if progress else 1,
    ) as bar:
        for region in grid.regions(chunk):
            if tuple(part.start for part in region) not in finished:
                yield region, solve_chunk(grid, region, chunk, tol, max_iter)
                bar.update(math.prod(part.stop - part.start for part in region))


def _in_memory(
    grid: Grid, chunks: Iterator[tuple[Region, dict[str, np.ndarray]]], attrs: dict[str, Any]
) -> xr.Dataset:
    what = f"the result, for {math.prod(grid.shape):,} lanes,"
    require_memory(grid.nbytes(), what, "Pass store= to keep it on disk.", host_limit)
    variables = grid.variables()
    arrays = {name: np.empty(x.shape, x.dtype) for name, x in variables.items()}
    for region, results in chunks:
        for name, x in results.items():
            arrays[name][region] = x
    data = {name: (x.dims, arrays[name], x.attrs) for name, x in variables.items()}
    return xr.Dataset(data, grid.coords(), attrs)


def _on_disk(
    path: Path, request: disk.Sweep, chunk: tuple[int, ...], solved: Callable[..., Iterator]
) -> xr.Dataset:
    with contextlib.ExitStack() as held:
        lock = Lock(path)
        claim = disk.claimed(path, request, chunk, lock)
        stamp, chunk, done = hosts.from_leader(lambda: held.enter_context(claim))
        chunks = Chunks.of(path, request.grid.shape, tuple(chunk), request.grid.variables())
        for region, results in solved(chunks.chunk, done):
            hosts.from_leader(functools.partial(disk.write, chunks, stamp, lock, region, results))
        return reading.dataset(path, stamp, verified=True)
