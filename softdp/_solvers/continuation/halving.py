"""A coarse subset of the temperatures is solved cold, and then its spacing is halved repeatedly."""

import functools

import jax.numpy as jnp
import numpy as np
from jax import Array

from softdp._backend.blocks import Group
from softdp._backend.kernels import take
from softdp._core.status import INVALID, RUNNING
from softdp._solvers.bellman import Centred
from softdp._solvers.continuation.prediction import (
    NEIGHBOURS,
    NODE_TIGHTENING,
    Fields,
    SolveBlock,
    Sweep,
)
from softdp._solvers.criteria.discounted import Discounted, default_max_iter
from softdp._solvers.methods.value_iteration import ValueIteration
from softdp._solvers.task import Plan, Result

FIRST_SHARE = 4  # at most one lane in this many is solved cold
FEWEST_BLOCKS, NARROWEST = 8, 16  # a block cannot learn from itself, but a narrow one is slow
COLD_BACKUPS = 2000  # the cold start may cost as much as this many backups of a lane in a block


@functools.lru_cache(maxsize=32)
def schedule(size: int, width: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The order of work, as places in the sorted temperatures.

    Returns the `[B, L]` places of each block, their `[B, NEIGHBOURS, L]` neighbours from earlier
    blocks, and `[B]` flags for the blocks that later ones lean on.
    """
    places, neighbours, leaned_on = [], [], []
    nodes = np.zeros(0, int)
    count = min(max(width, NEIGHBOURS + 1), size // FIRST_SHARE)
    while len(nodes) < size:
        last = count >= size
        level = np.arange(size) if last else np.linspace(0, size - 1, count).round().astype(int)
        level = np.setdiff1d(level, nodes)
        blocks = np.pad(level, (0, -len(level) % width), mode="edge").reshape(-1, width)
        known = nodes if len(nodes) else level[:1]
        first = np.searchsorted(known, blocks) - NEIGHBOURS // 2
        first = np.clip(first, 0, max(len(known) - NEIGHBOURS, 0))
        window = np.minimum(first[:, None] + np.arange(NEIGHBOURS)[:, None], len(known) - 1)
        places.append(blocks)
        neighbours.append(known[window])
        leaned_on += [not last] * len(blocks)
        nodes, count = np.union1d(nodes, level), 2 * count - 1
    return (
        np.concatenate(places).astype(np.int32),
        np.concatenate(neighbours).astype(np.int32),
        np.array(leaned_on),
    )


def _cold_start(group: Group[Fields], plan: Plan) -> tuple[Array, Array]:
    """`[S, 1]` values for the lanes without a solved neighbour, and the backups that they took.

    With some value iteration at α = 0, news crosses the model once, in one lane and without
    exponentials, instead of in every lane of the first block.
    """
    operator, settings = group.block(np.zeros(1, np.int32))
    operator = operator._replace(kernel=group.kernel, alpha=operator.zeros())
    zero, cold, none = operator.zeros(), operator.zeros(1), np.zeros(1, np.int32)
    if settings.warm_start is not None or plan.solvers.eliminates:
        return cold if settings.warm_start is None else settings.warm_start, jnp.asarray(none)
    leak, worthwhile = operator.leaks.least, group.kernel.cost(group.width) / group.kernel.cost(1)
    max_iter = default_max_iter(leak) if settings.max_iter is None else settings.max_iter
    max_iter = jnp.minimum(max_iter // 2, int(COLD_BACKUPS * worthwhile))
    criterion = Discounted(operator, None, max_iter, contracts=True)
    status = jnp.where((leak > 0) & (max_iter > 0), RUNNING, INVALID)
    state = criterion.run(
        [(ValueIteration(), None)], Centred(zero, cold, zero), jnp.asarray(none), status
    )
    value = criterion.result(state).value
    return jnp.where(jnp.isfinite(value), value, 0), state.iterations


def solve(group: Group[Fields], plan: Plan, solve_block: SolveBlock) -> Result:
    """Solve a group whose lanes differ only in α."""
    sweep, width = Sweep(group), min(group.width, max(group.size // FEWEST_BLOCKS, NARROWEST))
    places, neighbours, leaned_on = schedule(group.size, width)
    cold, cold_backups = _cold_start(group, plan)

    def step(done: Result, lanes: Array, around: Array, is_node: Array) -> Result:
        operator, settings = group.block(lanes)
        solved = take(done.iterations, around) > 0  # a lane that is still to come has made none
        predicted, warm = sweep.predict(done, operator.alpha, around, solved)
        settings = settings._replace(
            warm_start=jnp.where(warm, predicted, cold),
            spent=jnp.where(warm, 0, cold_backups),
            tightening=jnp.where(is_node, NODE_TIGHTENING, 1).astype(cold.dtype)[None],
        )
        return solve_block(plan, group.kernel, (operator, settings))

    lanes, around = take(sweep.order, places), take(sweep.order, neighbours)
    return group.fill(step, sweep.shapes, lanes, around, leaned_on)
