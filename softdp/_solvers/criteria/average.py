"""The long-run average reward is the limit of a vanishing discount.

For any h, the optimal gain of every state lies between the least and the greatest entry of
Th − h. The centred discounted values are such an h, and their bracket narrows in proportion to
1 − γ if the gain is the same everywhere. Discounting also keeps periodic chains convergent.
"""

import jax.numpy as jnp
from jax import Array

from softdp._core.loops import loop, select
from softdp._core.precision import precision
from softdp._core.status import (
    CONVERGED,
    DIVERGED,
    MAX_ITER,
    MULTICHAIN,
    PRECISION_LIMIT,
    RUNNING,
    first_that_holds,
)
from softdp._solvers.bellman import BellmanOperator
from softdp._solvers.certificate import within
from softdp._solvers.criteria.discounted import PROGRESS, Discounted, Stages
from softdp._solvers.leaks import Leaks
from softdp._solvers.task import Result, Settings
from softdp._solvers.values import Centred

DISCOUNTS = 6  # the leak falls by equal factors, and the last but one is the machine epsilon
MOST_BACKUPS = 10**5  # for one discount
TOL_SHARE = 1 / 4  # for the discounted solve; the rest is for the discount itself
MULTICHAIN_LEAK = 1e-5  # under a larger leak, a chain that mixes slowly looks like several
USELESS = 0.1  # a default bound above this share of a typical reward is no answer


def solve(operator: BellmanOperator, settings: Settings, start: Result, stages: Stages) -> Result:
    """The gain and bias of the lanes of `start` that are `RUNNING`. The operator has γ = 1."""
    tol, zero, figures = settings.tol, operator.zeros(), precision(start.value.dtype)
    max_iter = DISCOUNTS * MOST_BACKUPS if settings.max_iter is None else settings.max_iter
    typical = jnp.median(jnp.abs(operator.rewards.max(1)), 0) + operator.alpha
    typical += operator.smallest_reward()

    def body(state: tuple[Array, Result]) -> tuple[Array, Result]:
        number, last = state
        assert last.gain is not None
        leak = (2 * figures.roundoff) ** (number / (DISCOUNTS - 1)) + zero
        discounted = Discounted(
            operator._replace(one_minus_discount=leak, leaks=Leaks.between(leak, leak)),
            None if tol is None else TOL_SHARE * tol / leak,
            jnp.minimum(last.iterations + MOST_BACKUPS, max_iter),
        )
        warm_start = Centred.of(last.gain / leak, last.value, exact=False)
        solved = discounted.run(stages, warm_start, last.iterations, last.status)

        bias = solved.backup.value._replace(offset=zero)
        advantage = operator.advantage(bias)
        residual = operator.maximum(advantage)
        low, high = residual.min(0), residual.max(0)
        size, slack = jnp.maximum(high, -low), high / 2 - low / 2
        rounding, aim = operator.rounding(bias.radius, size), figures.aim * size
        bound = slack + rounding
        # If the gain differs between states, the bias grows as 1/leak and the bracket stays.
        apart = (2 * number >= DISCOUNTS) & (leak < MULTICHAIN_LEAK)
        apart &= (bound > PROGRESS * last.error_bound) & (leak * bias.radius > slack / 2)
        if tol is None:
            done = (slack <= aim) | (slack <= 2 * rounding) & ~apart
            blurred = done & (bound > USELESS * jnp.maximum(size, typical))
        else:
            done, blurred = bound <= within(tol), zero > 0
        status = first_that_holds(
            (~jnp.isfinite(bound), DIVERGED),
            (blurred, PRECISION_LIMIT),
            (done, CONVERGED),
            (apart, MULTICHAIN),
            ((solved.status == MAX_ITER) | (solved.iterations >= max_iter), MAX_ITER),
            (number < DISCOUNTS, RUNNING),
            otherwise=MAX_ITER if tol is None else PRECISION_LIMIT,
        )
        tie = 2 * operator.noise(bias, size) + 8 * jnp.minimum(slack, aim)  # as when discounted
        finished = operator.finish(bias.rest, advantage - residual[:, None], tie)
        new = Result(*finished, bound, solved.iterations, status, low / 2 + high / 2)
        return number + 1, select(last.status == RUNNING, new, last)

    first = jnp.ones((), zero.dtype), start._replace(gain=zero)
    return loop(lambda state: state[1].status == RUNNING, body, first)[1]
