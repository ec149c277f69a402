"""A lean start for batches of many small models.

On a model that fits in the first-level caches, the main loop's bookkeeping costs several times
more than its backups. This runs modified policy iteration with almost none, for as long as it
converges fast, and leaves the main loop to certify or finish the job.
"""

import jax.numpy as jnp
import numpy as np
from jax import lax

from softdp._arrays import Array
from softdp._loops import loop, when
from softdp._solvers.block import Block, Iterate, accuracy
from softdp._solvers.linear import TINY

SWEEPS = 10
STEPS = 16


def suits(block: Block, models: int) -> bool:
    """Whether the time saved is worth compiling a second loop."""
    return models >= 32 and block.states > TINY and block.kernel.cost(1) < 2e4


def run(block: Block, at: Iterate, wanted: Array, limit: Array) -> tuple[Iterate, Array]:
    """Improve `at` with fewer than `limit` backups, and count them."""
    tol = block.task.tol

    def body(state: tuple) -> tuple:
        rest, goal, backups, active = state
        here = at._replace(rest=rest)
        ahead = block.ahead(rest)
        residual = block.residual(here, ahead)
        low, high = residual.min(0), residual.max(0)
        scale = jnp.maximum(high, -low)
        size = jnp.where(block.even, high - low, scale)
        if tol is None:
            goal = jnp.where(backups == 0, accuracy(block.dtype) * scale / 4, goal)
        backups += active

        def evaluate(change: Array) -> Array:
            policy = block.greedy(here, ahead, residual, size / 1024)
            return block.kernel.restrict(policy, False).using(
                lambda apply: lax.fori_loop(0, SWEEPS, lambda _, x: residual + apply(x), change)
            )

        onward = active & (size > goal)
        change = when(onward, evaluate, residual)
        rest = jnp.where(active, rest + change - jnp.where(block.even, change[0], 0), rest)
        return rest, goal, backups, onward & (backups < jnp.minimum(limit - 1, STEPS))

    goal = block.zeros() if tol is None else tol * block.least_leak
    state = (at.rest, goal, block.per_lane(0, np.int32), wanted & (limit > 1))
    rest, _, backups, _ = loop(lambda state: state[-1], body, state)
    return Iterate.centred(at.offset, rest), backups
