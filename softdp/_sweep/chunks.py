"""This module chooses the size of a sweep's chunks, and solves each one on all devices."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh, PartitionSpec

from softdp._api.options import Options, lane_options
from softdp._api.solve import solve_arrays
from softdp._api.tune import mean_entropy
from softdp._backend.batching import raise_rank
from softdp._backend.profile import profile
from softdp._core.memory import memory_limit, require_memory
from softdp._model.mdp import MDP, arrays_of
from softdp._model.results import report
from softdp._sweep import hosts
from softdp._sweep.grid import Grid, Region, untraced

DISCOUNTS_PER_DEVICE = 4  # with this many, padding them to the devices wastes under a quarter


def chunk_shape(grid: Grid, stored: bool, most: int | None) -> tuple[int, ...]:
    """As many temperatures as fit, then as many discounts, of one model.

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
    shape = []
    for size in grid.shape[: grid.rank]:
        pieces = math.ceil(size / max(lanes, 1))
        shape.append(math.ceil(size / pieces))
        lanes //= shape[-1]
    return (*shape, *[1] * (len(grid.shape) - grid.rank))


def solve_chunk(
    grid: Grid,
    mdp: MDP,
    region: Region,
    chunk: tuple[int, ...],
    tol: float | None,
    max_iter: int | None,
) -> dict[str, np.ndarray]:
    """The variables in a region. Every region is padded to one shape, which compiles once."""
    mesh = Mesh(np.array(jax.devices()), ("lanes",))
    padded = list(chunk[: grid.rank])
    # Discounts are dealt out if there are enough, so that runs of temperatures stay whole.
    split = int(
        grid.sweeps_discount and padded[1] >= min(padded[0], DISCOUNTS_PER_DEVICE * mesh.size)
    )
    padded[split] += -padded[split] % mesh.size
    runs = (labels[part] for labels, part in zip(grid.axes.values(), region, strict=True))
    alpha, *discount = np.ix_(
        *(np.pad(x, (0, n - len(x)), "edge") for x, n in zip(runs, padded, strict=False))
    )
    mdp = mdp.replace(discount=discount[0]) if discount else raise_rank(mdp, 1)
    arguments = hosts.share(mesh, (mdp, lane_options(mdp, alpha, tol=tol, max_iter=max_iter)))
    results = hosts.gather(untraced(_sharded(grid.fields, mesh, split, arguments)))
    used = tuple(slice(part.stop - part.start) for part in region[: grid.rank])
    return {name: x[used + (None,) * (len(region) - grid.rank)] for name, x in results.items()}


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
    solution = report(solve_arrays("auto", arrays_of(mdp), options), ("value",), strict=True)
    first = solution.value if mdp.horizon is None else solution.value[..., 0, :]
    names = ("value", "error_bound", "iterations", "status", *fields)
    return {name: getattr(solution, name) for name in names} | {
        "start_value": (
            jnp.where((mdp.initial == 0) & (first == -jnp.inf), 0, first) * mdp.initial
        ).sum(-1),
        "mean_entropy": mean_entropy(solution, (~mdp.terminal).astype(mdp.dtype)),
    }
