"""Many temperatures of one model: solve a few, predict the rest, and certify every lane.

The lanes are sorted by α. A coarse subset is solved cold, and then halved again and again, each
lane starting from a polynomial in log α through solved neighbours. A prediction is only a start:
the ordinary loop certifies it, or corrects it.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from softdp._arrays import Array, stored, take, total
from softdp._batch import Group
from softdp._formats.base import Kernel
from softdp._solution import Status
from softdp._solvers import discounted
from softdp._solvers.block import Block
from softdp._solvers.task import Plan, Result, Task

FEWEST = 48  # temperatures; below this, continuation has nothing to gain
NEIGHBOURS = 12
NODE_AIM = 1 / 4  # interpolation magnifies the errors of its nodes, so they are solved tighter


@functools.lru_cache(maxsize=32)
def schedule(size: int, width: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The order of work, as places in the sorted temperatures.

    Returns the `[B, L]` places of each block, their `[B, NEIGHBOURS, L]` neighbours from earlier
    blocks, and `[B]` flags for the blocks that later ones lean on.
    """
    places, neighbours, leaned_on = [], [], []
    nodes = np.zeros(0, int)
    count = min(max(width, NEIGHBOURS + 1), size // 4)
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
    tame = (jnp.abs(weights).sum(0) < 1000) & used.any(0)
    return jnp.where(tame, weights, nearest)


def _cold_start(group: Group) -> Array:
    """`init`, or else some value iteration at α = 0.

    News crosses the model once here, in one lane and without exponentials, instead of in every
    lane of the first block.
    """
    task: Task = group.block(np.zeros(1, np.int32))
    if task.init is not None:
        return task.init
    backups = 2000 * group.kernel.cost(group.width) / group.kernel.cost(1)
    hard = task._replace(
        alpha=jnp.zeros_like(task.alpha), tol=None, max_iter=np.full(1, max(backups, 1), np.int32)
    )
    plan = Plan("value_iteration", False)
    value = discounted.solve(Block(group.kernel, hard), plan, task.complement > 0).value
    return jnp.where(jnp.isfinite(value), value, 0)


def solve(group: Group, solve_block: Callable[[Kernel, Task, Array], Result]) -> Result:
    """Solve a group whose lanes differ only in α."""
    task: Task = group.fields
    alphas = jnp.broadcast_to(task.alpha, group.shape).ravel()
    order = jnp.argsort(alphas).astype(np.int32)
    # A block cannot learn from itself, so there must be several.
    places, neighbours, leaned_on = schedule(group.size, min(group.width, max(group.size // 8, 16)))

    cold = _cold_start(group)

    def step(done: Result, lanes: Array, around: Array, is_node: Array) -> Result:
        block: Task = group.block(lanes)
        # A lane that has not been solved yet has made no backups.
        usable = (take(done.iterations, around) > 0) & (
            (take(done.status, around) == Status.CONVERGED)
            | (take(done.status, around) == Status.PRECISION_LIMIT)
        )
        weights = lagrange(block.alpha, take(alphas, around), usable)[..., None]
        values = jnp.where(weights != 0, weights * take(done.value, around), 0)
        guess = stored(total(values, 0)).T
        guess = jnp.where(usable.any(0), guess, cold)
        aim = jnp.where(is_node, NODE_AIM, 1).astype(alphas.dtype)
        return solve_block(group.kernel, block._replace(init=guess), aim)

    states, actions = task.rewards.shape[-2:]
    shapes = Result(
        jax.ShapeDtypeStruct((states, 1), alphas.dtype),
        jax.ShapeDtypeStruct((states, actions, 1), alphas.dtype),
        jax.ShapeDtypeStruct((1,), alphas.dtype),
        *[jax.ShapeDtypeStruct((1,), np.int32)] * 2,
    )
    return group.fill(step, shapes, take(order, places), take(order, neighbours), leaned_on)
