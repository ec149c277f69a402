"""This module chooses the size of a sweep's chunks, and solves each one on all devices."""

import functools
import math
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.sharding import Mesh, PartitionSpec

from softdp._api.options import Options, lane_options, task
from softdp._api.risk import as_solved
from softdp._api.solve import solve_arrays
from softdp._api.tune import mean_entropy
from softdp._backend.batching import nbytes, raise_rank
from softdp._backend.profile import profile
from softdp._core.arrays import to_device
from softdp._core.memory import memory_limit, require_memory
from softdp._model.mdp import MDP, arrays_of, from_model_arrays
from softdp._model.results import NUMBERS, Solution, report
from softdp._solvers.continuation.directions import FEWEST_LANES
from softdp._solvers.returns import Lanes, split_start_value
from softdp._solvers.task import Plan
from softdp._sweep import hosts
from softdp._sweep.grid import RETURNS, TABLES, Grid, Region, untraced

POINTS_PER_DEVICE = 4  # with this many, padding them to the devices wastes under a quarter


def chunk_shape(grid: Grid, stored: bool, most: int | None) -> tuple[int, ...]:
    """As many temperatures as fit, then as many discounts, and if those are few, several models.

    Long runs of temperatures are the cheapest, but a store takes shorter ones: a chunk is what an
    interruption loses.
    """
    mdp = grid.first
    copies = 1 + 2 * (mdp.num_actions > profile().unrolled_axis) + 2 * len(grid.fields)  # of Q
    entries = (mdp.horizon or 1) * mdp.num_states * (3 + copies * mdp.num_actions)
    lane_bytes = entries * mdp.dtype.itemsize
    require_memory(lane_bytes, "one lane of this sweep", "Ask for fewer fields.")
    limits = profile().stored_chunk if stored else profile().chunk
    memory = memory_limit() * (jax.device_count() if limits.per_device else 1)
    room, widest = min(limits.share * memory, limits.bytes), limits.lanes
    lanes = int(min(room // lane_bytes, most or widest * jax.device_count()))
    shape: list[int] = []
    for axis, size in enumerate(grid.shape):
        if axis == grid.rank:  # lanes that cannot be continued within a model need its neighbours
            own = math.prod(shape)
            models = int(room // (own * lane_bytes + nbytes(mdp)))
            lanes = min(lanes, models) if own < FEWEST_LANES <= own * models else 1
            lanes = lanes if math.prod(grid.shape) >= FEWEST_LANES else 1
        pieces = math.ceil(size / max(lanes, 1))
        shape.append(math.ceil(size / pieces))
        lanes //= shape[-1]
    return tuple(shape)


def solve_chunk(
    grid: Grid, region: Region, chunk: tuple[int, ...], tol: float | None, max_iter: int | None
) -> dict[str, np.ndarray]:
    """The variables in a region. Every region is padded to one shape, which compiles once."""
    sizes = tuple(part.stop - part.start for part in region)
    places = list(np.ndindex(sizes[grid.rank :]))
    corner = [part.start for part in region[grid.rank :]]
    models = [grid.model(tuple(np.add(corner, place).tolist())) for place in places]
    models = [as_solved(mdp, "risk" in grid.axes) for mdp in models]
    solve = functools.partial(_solve_batch, grid, region[: grid.rank], tol, max_iter)
    if all(_layout(mdp) == _layout(models[0]) for mdp in models):
        return solve(models, sizes, chunk)
    ones = (1,) * len(corner)
    parts = [solve([x], sizes[: grid.rank] + ones, chunk[: grid.rank] + ones) for x in models]

    def join(*arrays: np.ndarray) -> np.ndarray:
        return np.stack(arrays, grid.rank).reshape(sizes + arrays[0].shape[len(sizes) :])

    return jax.tree.map(join, *parts)


def _layout(mdp: MDP) -> tuple:
    leaves, tree = jax.tree.flatten(mdp)
    return tree, [(x.shape, x.dtype) for x in leaves]


def _solve_batch(
    grid: Grid,
    region: Region,
    tol: float | None,
    max_iter: int | None,
    models: list[MDP],
    sizes: tuple[int, ...],
    chunk: tuple[int, ...],
) -> dict[str, np.ndarray]:
    """Solve models of one layout at the temperatures and discounts of a region."""
    mesh, padded = Mesh(np.array(jax.devices()), ("lanes",)), list(chunk)
    # Another axis is dealt out if it is long enough, so that runs of temperatures stay whole.
    enough = max(min(padded[0], POINTS_PER_DEVICE * mesh.size), 2)
    split = next((axis for axis, size in enumerate(padded) if axis and size >= enough), 0)
    padded[split] += -padded[split] % mesh.size
    index = np.ix_(*(np.minimum(np.arange(n), m - 1) for n, m in zip(padded, sizes, strict=True)))
    axes = zip(grid.axes.items(), region, index, strict=False)
    lanes: dict[str, Any] = {name: x[part][i] for (name, x), part, i in axes}

    def batched(*leaves: Array) -> Array:
        """The leaves as one array, of length one along the axes on which they agree."""
        if all(x is leaves[0] for x in leaves):
            return raise_rank(leaves[0], len(sizes))
        arrays = [np.asarray(x) for x in leaves]
        if all(np.array_equal(x, arrays[0]) for x in arrays):
            return raise_rank(leaves[0], len(sizes))
        x = np.stack(arrays).reshape((1,) * grid.rank + sizes[grid.rank :] + leaves[0].shape)
        for axis in range(grid.rank, len(sizes)):
            if (x == (first := x.take([0], axis))).all():
                x = first
            elif padded[axis] > sizes[axis]:
                x = x.take(index[axis].ravel(), axis)
        return to_device(x)

    mdp = from_model_arrays(jax.tree.map(batched, *map(arrays_of, models)), models[0]._names)
    mdp = mdp.replace(discount=lanes.pop("discount", None))
    options = lane_options(mdp, **lanes, tol=tol, max_iter=max_iter, regulariser=grid.regulariser)
    options = options._replace(valid=options.valid & (index[split] >= 0))  # so that it can be split
    arguments = hosts.share(mesh, (mdp, options))
    results = hosts.gather(untraced(_sharded(grid.fields, mesh, split, arguments)))
    used = tuple(map(slice, sizes))
    return {
        name: np.broadcast_to(x[used], sizes + x.shape[len(sizes) :]) for name, x in results.items()
    }


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _sharded(
    fields: tuple[str, ...], mesh: Mesh, split: int, arguments: tuple[MDP, Options]
) -> dict[str, Array]:
    """Give each device a run of lanes along the axis `split`. They do not communicate."""
    lanes = PartitionSpec(*[None] * split, "lanes")
    specs = jax.tree.map(lambda x: lanes if x.shape[split] > 1 else PartitionSpec(), arguments)
    function = functools.partial(_variables, fields)
    return jax.shard_map(function, mesh=mesh, in_specs=specs, out_specs=lanes, check_vma=False)(
        *arguments
    )


def _variables(fields: tuple[str, ...], mdp: MDP, options: Options) -> dict[str, Array]:
    solution = report(solve_arrays("auto", arrays_of(mdp), options), NUMBERS, strict=True)
    names = (*NUMBERS, "error_bound", "iterations", "status", *(x for x in TABLES if x in fields))
    variables = {name: getattr(solution, name) for name in names} | {
        "mean_entropy": mean_entropy(solution, (~mdp.terminal).astype(mdp.dtype)),
    }
    return variables | (_returns(mdp, options, solution, variables) if "returns" in fields else {})


def _returns(
    mdp: MDP, options: Options, solution: Solution, variables: dict[str, Array]
) -> dict[str, Array]:
    model, initial = arrays_of(mdp), mdp.initial
    initial = raise_rank(initial, solution.status.ndim + 1 - initial.ndim)
    operator, settings = task(model, options)
    means = variables["start_value"], variables["mean_entropy"]
    lanes = Lanes(solution.policy, solution.entropy, initial, *means)
    plan = Plan("auto", model.criteria)
    parts = split_start_value(plan, operator, settings, lanes, model.horizon)
    return dict(zip(RETURNS, parts, strict=True))
