"""Refinement makes each state accurate to its own scale, however large other states' values are.

A solver's error follows the largest value. So after a pass, the states that are large against that
error are settled. The next pass holds them fixed, and solves for a correction to the others. That
is again an MDP, whose rewards are the advantages of the values so far, and whose values are tiny.
Most models are settled by the first pass (docs/mathematics.md).
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from softdp._backend.kernels import largest, materialised, max_norm
from softdp._core.arrays import where
from softdp._core.loops import loop, select, when
from softdp._core.precision import precision
from softdp._core.status import CONVERGED, MAX_ITER, RUNNING
from softdp._expectations.mean import Expectation
from softdp._solvers.bellman import UNDERFLOWS, BellmanOperator
from softdp._solvers.leaks import Leaks
from softdp._solvers.task import Result

PROMISE_SHARE = 0.5  # for one pass; the rest is for the errors of the states that it holds fixed
HEADROOM = 2.0**10  # a scaled value stays this far below the largest float


class Scales(NamedTuple):
    """What a pass must know to judge its correction against the whole value, in its own units."""

    anchor: Array  # [S, L]: the values that it corrects
    settled: Array  # [S, L]
    floor: Array  # [S, L]: no state's own scale is smaller
    bonus: Array  # [L]: the size of the bonus in the states that are not settled
    corrects: Array  # [L]: this is not the first pass
    factor: Array  # [L]: a power of two, which multiplies its numbers so that they do not underflow

    def own(self, correction: Array) -> Array:
        """A lower bound on each state's own scale."""
        return jnp.maximum(jnp.abs(self.anchor + correction), self.floor)


class Problem(NamedTuple):
    """What the next pass solves."""

    scales: Scales
    rewards: Array
    expectation: Expectation


def least_resolved(error: Array) -> Array:
    """The smallest own scale that a pass with this error settles."""
    return error / (PROMISE_SHARE * precision(error.dtype).promise)


# From an operator, its scales and the result so far, to a correction and the own scale that each
# state needs in order to be settled.
type Pass = Callable[[BellmanOperator, Scales, Result], tuple[Result, Array]]


def refine(
    operator: BellmanOperator,
    solve_pass: Pass,
    start: Result,
    floor: Array,
    max_iter: Array | None,
    from_scratch: bool = False,
) -> Result:
    """Run passes in the lanes of `start` that are `RUNNING`, from values of 0.

    With `from_scratch`, a pass forgets the values of the states that are not settled.
    """
    figures, tiny = precision(floor.dtype), jnp.finfo(floor.dtype).tiny
    floor = jnp.broadcast_to(floor, start.value.shape)

    def body(state: tuple[Result, Problem, Array]) -> tuple[Result, Problem, Array]:
        old, problem, last = state
        running, scales, unit = old.status == RUNNING, problem.scales, 1 / problem.scales.factor
        new, needed = solve_pass(_posed(operator, problem), scales, old)
        kept, needed = scales.settled | ~running, needed * unit
        value = jnp.where(kept, old.value, (scales.anchor + new.value) * unit)
        # At α = 0, an action that is behind must not come to tie by underflow.
        behind = jnp.maximum(new.advantage, -UNDERFLOWS * tiny)
        behind = jnp.where(operator.pair_temperature == 0, behind, jnp.inf)
        advantage = jnp.minimum(new.advantage * unit, behind)
        advantage = jnp.where(kept[:, None], old.advantage, advantage)
        resting = select(kept, old.resting, new.resting)
        # The first pass proves the bound. A later one adds to it what it changes.
        first = running & ~scales.corrects
        bound = jnp.where(first, new.error_bound, old.error_bound + max_norm(value - old.value))
        settled, level = kept | (jnp.maximum(jnp.abs(value), floor) >= needed), needed.max(0)

        def following(_: Problem) -> Problem:
            bonus = _bonus_sizes(operator, advantage)
            done = settled | (bonus >= needed)
            # A value within the error may be exactly 0, which only a start from 0 can show.
            known = jnp.abs(value) > PROMISE_SHARE * figures.promise * level
            anchor = jnp.where(
                jnp.isfinite(value) & (done | (known & (not from_scratch))), value, 0
            )
            bonus = jnp.where(done, 0, bonus).max(0)
            corrects = jnp.ones_like(running)
            return _correction(operator, Scales(anchor, done, floor, bonus, corrects, unit))

        again = running & (new.status == CONVERGED) & ~settled.all(0)
        problem = when(again, following, problem)
        more = (problem.scales.settled & ~scales.settled).any(0)
        again &= ~problem.scales.settled.all(0) & (more | (level < last / 2))
        room = True if max_iter is None else new.iterations + 1 < max_iter  # for two more backups
        status = jnp.where(again, where(room, RUNNING, MAX_ITER), new.status)
        ending = new.iterations + (again & room), status
        ending = select(running, ending, (old.iterations, old.status))
        return Result(value, advantage, bound, *ending, resting=resting), problem, level

    zero, zeros = jnp.asarray(operator.zeros()), operator.zeros(1)
    terminal = jnp.broadcast_to(
        False if operator.terminal is None else operator.terminal, zeros.shape
    )
    if operator.terminal is not None:
        start = start._replace(value=jnp.where(terminal, operator.terminal_value, start.value))
    scales = Scales(zeros, terminal, floor, operator.alpha, zero > 0, zero + 1)
    expectation = operator.expectation.neutral_around(operator.kernel, zeros)
    rewards = jnp.broadcast_to(operator.rewards, start.advantage.shape)
    state = start, Problem(scales, rewards, expectation), start.error_bound
    return loop(lambda state: state[0].status == RUNNING, body, state)[0]


def _posed(operator: BellmanOperator, problem: Problem) -> BellmanOperator:
    """The operator of a pass, in which the episode ends in every settled state."""
    scales, factor = problem.scales, problem.scales.factor
    (least, most, uniform), holds = operator.leaks, scales.settled.any(0)
    roundings = operator.regulariser.bounds(operator.rewards.shape[1], 0.0)[1]
    error = operator.roundoff * roundings * scales.bonus + UNDERFLOWS * jnp.finfo(factor.dtype).tiny
    return operator._replace(
        rewards=problem.rewards,
        expectation=problem.expectation,
        alpha=operator.alpha * factor,
        state_alpha=jax.tree.map(lambda alpha: alpha * factor, operator.state_alpha),
        fixed_error=jnp.where(scales.corrects, error, operator.fixed_error),
        held=scales.settled,
        leaks=Leaks(least, jnp.where(holds, 1.0, most), uniform & ~holds),
    )


def _bonus_sizes(operator: BellmanOperator, advantage: Array) -> Array:
    """`[S, L]`: the size of the terms that the likeliest action adds to each state's bonus."""
    if operator.log_weights is None:
        return jnp.abs(largest(advantage, 1))
    prior = operator.pair_temperature * operator.log_weights
    scores = materialised(advantage + prior)
    likeliest = scores >= largest(scores, 1, keepdims=True)
    return largest(jnp.where(likeliest, jnp.abs(advantage) + jnp.abs(prior), 0), 1)


def _correction(operator: BellmanOperator, scales: Scales) -> Problem:
    """The problem whose rewards are Q − V at the anchor, and whose values are V* − V.

    A settled state gets one action, which pays nothing.
    """
    info, size = jnp.finfo(scales.anchor.dtype), max_norm(scales.anchor) + operator.alpha
    # This lifts the rounding of the smallest normal number, over a long episode, above underflow.
    factor = jnp.clip(info.max / HEADROOM / size, 1, 1 / info.eps**2)
    factor = materialised(lax.reduce_precision(factor, info.nexp, mantissa_bits=0))
    anchor = scales.anchor * factor
    change, expectation = operator.expectation.scaled(factor).around(operator.kernel, anchor)
    paid = jnp.where(
        operator.allowed, jnp.maximum(operator.rewards * factor, info.min / 2), -np.inf
    )
    advantage = operator.continuation * change + (paid - operator.leak * anchor[:, None])
    weights, first = operator.log_weights, np.arange(advantage.shape[1])[:, None] == 0
    nothing = 0.0 if weights is None else -(operator.pair_temperature * factor) * weights
    settled = where(first, nothing, -np.inf).astype(anchor.dtype)
    floor, bonus = scales.floor * factor, scales.bonus * factor
    scales = scales._replace(anchor=anchor, floor=floor, bonus=bonus, factor=factor)
    return Problem(scales, jnp.where(scales.settled[:, None], settled, advantage), expectation)
