"""Continuation solves a few temperatures of a model, predicts the rest, and certifies every lane.

The lanes are sorted by α. A coarse subset is solved cold, and then halved again and again, each
lane starting from a polynomial in log α through solved neighbours. A prediction is only a start:
the ordinary loop certifies it, or corrects it.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from softdp._backend.blocks import Group
from softdp._backend.kernels import materialised, take, total
from softdp._core.status import CONVERGED, INVALID, PRECISION_LIMIT, RUNNING
from softdp._solvers.bellman import BellmanOperator, Centred
from softdp._solvers.criteria.discounted import Discounted, default_max_iter
from softdp._solvers.methods.value_iteration import ValueIteration
from softdp._solvers.task import Plan, Result, Settings
from softdp._transitions.base import Kernel

FEWEST = 48  # temperatures; below this, continuation has nothing to gain
NEIGHBOURS = 12  # nodes of a prediction; more would magnify their errors more than they help
NODE_TIGHTENING = 1 / 4  # since those errors are magnified, nodes are solved tighter
MOST_GAIN = 1000  # a polynomial that magnifies them more than this is dropped for one neighbour
FIRST_SHARE = 4  # at most one lane in this many is solved cold
FEWEST_BLOCKS, NARROWEST = 8, 16  # a block cannot learn from itself, but a narrow one is slow
COLD_BACKUPS = 2000  # the cold start may cost as much as this many backups of a lane in a block

Fields = tuple[BellmanOperator, Settings]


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


def lagrange(alpha: Array, nodes: Array, usable: Array) -> Array:
    """Weights `[N, L]` that interpolate in log α between the usable, sorted `[N, L]` nodes."""
    index = jnp.arange(len(nodes))[:, None]
    x = jnp.log(nodes / alpha)
    x = jnp.where(nodes == alpha, 0, x)
    repeated = (nodes == jnp.roll(nodes, 1, 0)) & jnp.roll(usable, 1, 0) & (index > 0)
    used = usable & ~repeated & jnp.isfinite(x)
    others = used[None] & (index != index.T)[..., None]
    weights = jnp.where(used, jnp.where(others, x[None] / (x[None] - x[:, None]), 1).prod(1), 0)
    distance = jnp.where(usable, jnp.abs(nodes - alpha), jnp.inf)
    nearest = usable & (index == distance.argmin(0))
    tame = (jnp.abs(weights).sum(0) < MOST_GAIN) & used.any(0)
    return jnp.where(tame, weights, nearest)


def _cold_start(group: Group[Fields], plan: Plan) -> tuple[Array, Array]:
    """`[S, 1]` values for the lanes without a solved neighbour, and the backups that they took.

    With some value iteration at α = 0, news crosses the model once, in one lane and without
    exponentials, instead of in every lane of the first block.
    """
    operator, settings = group.block(np.zeros(1, np.int32))
    operator = operator._replace(kernel=group.kernel, alpha=operator.zeros())
    zero, cold, none = operator.zeros(), operator.zeros(1), np.zeros(1, np.int32)
    if (
        settings.warm_start is not None
        or plan.solvers.eliminates
        or "discounted" not in plan.criteria
    ):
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


def solve(
    group: Group[Fields], plan: Plan, solve_block: Callable[[Kernel, Fields], Result]
) -> Result:
    """Solve a group whose lanes differ only in α."""
    alphas = jnp.broadcast_to(group.fields[0].alpha, group.shape).ravel()
    order = jnp.argsort(alphas).astype(np.int32)
    width = min(group.width, max(group.size // FEWEST_BLOCKS, NARROWEST))
    places, neighbours, leaned_on = schedule(group.size, width)
    cold, cold_backups = _cold_start(group, plan)

    def step(done: Result, lanes: Array, around: Array, is_node: Array) -> Result:
        operator, settings = group.block(lanes)
        # A lane that has not been solved yet has made no backups.
        status, solved = take(done.status, around), take(done.iterations, around) > 0
        usable = solved & ((status == CONVERGED) | (status == PRECISION_LIMIT))
        weights = lagrange(operator.alpha, take(alphas, around), usable)[..., None]
        values = jnp.where(weights != 0, weights * take(done.value, around), 0)
        settings = settings._replace(
            warm_start=jnp.where(usable.any(0), materialised(total(values, 0)).T, cold),
            spent=jnp.where(usable.any(0), 0, cold_backups),
            tightening=jnp.where(is_node, NODE_TIGHTENING, 1).astype(alphas.dtype)[None],
        )
        return solve_block(group.kernel, (operator, settings))

    shapes = jax.eval_shape(lambda: Result.unsolved(group.block(places[0, :1])[0], INVALID))
    return group.fill(step, shapes, take(order, places), take(order, neighbours), leaned_on)
