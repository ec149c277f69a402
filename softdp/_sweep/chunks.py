"""One chunk of a sweep: its size, and its solution on all devices."""

import functools
import math
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, PartitionSpec

from softdp._arrays import UNROLL, Array
from softdp._batch import on_cpu, raise_rank
from softdp._checks import memory_limit, require_memory
from softdp._mdp import MDP, parts_of
from softdp._solution import report
from softdp._solve import _solve, lane_options, plan_for
from softdp._solvers.task import Plan
from softdp._sweep import hosts
from softdp._sweep.grid import Grid, Region
from softdp._tune import mean_entropy


def chunk_shape(grid: Grid, stored: bool, most: int | None) -> tuple[int, ...]:
    """As many temperatures as fit, then as many discounts, of one model.

    Long runs of temperatures are the cheapest, but a store takes shorter ones: a chunk is what an
    interruption loses.
    """
    mdp = grid.first
    copies = 1 + 2 * (mdp.num_actions > UNROLL) + 2 * len(grid.fields)  # of Q
    entries = (mdp.horizon or 1) * mdp.num_states * (3 + copies * mdp.num_actions)
    lane_bytes = entries * mdp.dtype.itemsize
    require_memory(lane_bytes, "one lane of this sweep", "Ask for fewer fields.")
    if on_cpu():  # whose devices share one memory
        room = min(memory_limit() / 8, 2**28 if stored else 2**30)
        widest = 2**10 if stored else 2**13
    else:
        room, widest = memory_limit() / 4 * jax.device_count(), 2**14 if stored else 2**16
    if stored:
        room = min(room, 2**30)  # a chunk is one file for each variable
    lanes = int(min(room // lane_bytes, most or widest * jax.device_count()))
    shape = []
    for size in grid.shape[: grid.rank]:
        pieces = math.ceil(size / max(lanes, 1))
        shape.append(math.ceil(size / pieces))
        lanes //= shape[-1]
    return (*shape, *[1] * (len(grid.shape) - grid.rank))


def solve_chunk(
    grid: Grid, mdp: MDP, region: Region, chunk: tuple[int, ...], tol: Any, max_iter: Any
) -> dict[str, np.ndarray]:
    """The variables in a region. Every region is padded to one shape, which compiles once."""
    mesh = Mesh(np.array(jax.devices()), ("lanes",))
    padded = list(chunk[: grid.rank])
    # Discounts are dealt out if there are enough, so that runs of temperatures stay whole.
    split = int(grid.sweeps_discount and padded[1] >= min(padded[0], 4 * mesh.size))
    padded[split] += -padded[split] % mesh.size
    runs = (labels[part] for labels, part in zip(grid.axes.values(), region, strict=True))
    alpha, *discount = np.ix_(
        *(np.pad(x, (0, n - len(x)), "edge") for x, n in zip(runs, padded, strict=False))
    )
    mdp = mdp.replace(discount=discount[0]) if discount else raise_rank(mdp, 1)
    plan = plan_for(parts_of(mdp), "auto")
    arguments = hosts.share(mesh, (mdp, lane_options(mdp, alpha, tol=tol, max_iter=max_iter)))
    results = hosts.gather(_sharded(plan, grid.fields, mesh, split, *arguments))
    used = tuple(slice(part.stop - part.start) for part in region[: grid.rank])
    return {name: x[used + (None,) * (len(region) - grid.rank)] for name, x in results.items()}


@functools.partial(jax.jit, static_argnums=(0, 1, 2, 3))
def _sharded(
    plan: Plan, fields: tuple[str, ...], mesh: Mesh, split: int, *arguments: Any
) -> dict[str, Array]:
    """Give each device a run of lanes along the axis `split`. They do not communicate."""
    lanes = PartitionSpec(*[None] * split, "lanes")
    specs = jax.tree.map(lambda x: lanes if x.shape[split] > 1 else PartitionSpec(), arguments)
    function = functools.partial(_variables, plan, fields)
    return jax.shard_map(function, mesh=mesh, in_specs=specs, out_specs=lanes, check_vma=False)(
        *arguments
    )


def _variables(plan: Plan, fields: tuple[str, ...], mdp: MDP, options: dict) -> dict[str, Array]:
    solution = report(_solve(plan, parts_of(mdp), options), ("value",), strict=True)
    first = solution.value if mdp.horizon is None else solution.value[..., 0, :]
    names = ("value", "error_bound", "iterations", "status", *fields)
    return {name: getattr(solution, name) for name in names} | {
        "start_value": (first * mdp.initial).sum(-1),
        "mean_entropy": mean_entropy(solution, (~mdp.terminal).astype(mdp.dtype)),
    }
