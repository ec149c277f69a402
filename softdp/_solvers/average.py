"""Long-run average reward, as the limit of a vanishing discount.

For any h, the optimal gain of every state lies between the least and the greatest entry of
Th − h. The centred discounted values are such an h, and their bracket narrows in proportion to
1 − γ if the gain is the same everywhere. Discounting also keeps periodic chains convergent.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from softdp._arrays import Array
from softdp._formats.base import Kernel
from softdp._loops import loop, select
from softdp._solution import Status
from softdp._solvers import discounted
from softdp._solvers.block import Block, Iterate, accuracy
from softdp._solvers.task import Plan, Task

STAGES = 6
MOST_BACKUPS = 10**5  # in one stage
_OUTCOMES = Status.DIVERGED, Status.CONVERGED, Status.MULTICHAIN, Status.MAX_ITER


class Average(NamedTuple):
    gain: Array
    bias: Array  # [S]
    gap: Array  # [S, A]
    error_bound: Array
    iterations: Array
    status: Array


def solve(kernel: Kernel, task: Task) -> Average:
    block = Block(kernel, task._replace(complement=jnp.zeros_like(task.complement)))
    zero, count = block.zeros(), block.per_lane(0, np.int32)
    cap = STAGES * MOST_BACKUPS if task.max_iter is None else task.max_iter

    def body(state: tuple[Array, Average, Array]) -> tuple[Array, Average, Array]:
        stage, last, active = state
        leak = (2 * block.roundoff) ** (stage / 5)
        at = Iterate.centred(last.gain / leak, last.bias, False)
        staged = task._replace(
            complement=leak[None],
            tol=None if task.tol is None else task.tol / leak / 4,
            max_iter=jnp.clip(cap - last.iterations, 1, MOST_BACKUPS),
        )
        outcome = discounted.iterate(Block(kernel, staged), Plan("auto", False), at, active, 1.0)

        at = outcome.at._replace(offset=zero)
        residual = block.residual(at, outcome.ahead)
        low, high = residual.min(0), residual.max(0)
        size = jnp.maximum(high, -low)
        slack, rounding = high / 2 - low / 2, block.rounding(at.radius, size)
        bound = slack + rounding
        if task.tol is None:
            done = slack <= jnp.maximum(accuracy(block.dtype) * size, 2 * rounding)
        else:
            done = bound <= task.tol * (1 - 4 * block.roundoff)
        # If the gain differs between states, the bias grows as 1/leak and the bracket stays.
        apart = (stage >= 3) & (leak < 1e-5) & (bound > 0.7 * last.error_bound)
        apart &= leak * at.radius > slack / 2
        done &= ~(apart & (slack > accuracy(block.dtype) * size) & (task.tol is None))
        iterations = last.iterations + outcome.backups
        capped = (outcome.status == np.int32(Status.MAX_ITER)) | (iterations >= cap)
        status = jnp.select(
            [~jnp.isfinite(bound), done, apart, capped | (task.tol is None)],
            [np.int32(s) for s in _OUTCOMES],
            np.int32(Status.PRECISION_LIMIT),
        )
        gap = block.advantage(at, outcome.ahead) - residual[:, None]
        tie = 2 * block.noise(at, size) + 8 * jnp.minimum(slack, accuracy(block.dtype) * size)
        bias, gap = block.finish(at.rest, gap, tie)
        new = select(
            active, Average(low / 2 + high / 2, bias, gap, bound, iterations, status), last
        )
        ended = done | apart | capped | ~jnp.isfinite(bound) | (stage >= STAGES)
        return stage + 1, new, active & ~ended

    first = Average(
        zero, block.zeros(block.states), block.zeros(block.states, block.actions),
        zero + jnp.inf, count, count + np.int32(Status.INVALID),
    )  # fmt: skip
    state = (jnp.ones((), block.dtype), first, block.per_lane(task.valid, bool))
    return loop(lambda state: state[2], body, state)[1]
