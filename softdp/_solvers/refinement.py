"""Refinement makes each state accurate to its own scale, however large other states' values are.

A solver's error follows the largest value. So after a pass, the states that are large against that
error are settled. The next pass holds them fixed, and solves for a correction to the others. That
is again an MDP, whose rewards are the advantages of the values so far, and whose values are tiny.
Most models are settled by the first pass (docs/mathematics.md).
"""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from softdp._backend.kernels import max_norm
from softdp._core.arrays import where
from softdp._core.loops import loop, select, when
from softdp._core.precision import precision
from softdp._core.status import CONVERGED, MAX_ITER, RUNNING
from softdp._solvers.bellman import BellmanOperator
from softdp._solvers.leaks import Leaks
from softdp._solvers.task import Result

PROMISE_SHARE = 0.5  # for one pass; the rest is for the errors of the states that it holds fixed


class Scales(NamedTuple):
    """What a pass must know to judge its correction against the whole value."""

    anchor: Array  # [S, L]: the values that it corrects
    settled: Array  # [S, L]
    floor: Array  # [L]: no state's own scale is smaller
    corrects: Array  # [L]: this is not the first pass

    def own(self, correction: Array) -> Array:
        """A lower bound on each state's own scale, which is infinite once it is settled."""
        size = jnp.maximum(jnp.abs(self.anchor + correction), self.floor)
        return jnp.where(self.settled, jnp.inf, size)


def least_resolved(error: Array, radius: Array) -> Array:
    """The smallest own scale that a pass with this error, on values this far apart, settles."""
    figures = precision(error.dtype)
    return jnp.maximum(error / (PROMISE_SHARE * figures.promise), radius / figures.resolved_range)


# From an operator, its scales and the result so far, to a correction and its `least_resolved`.
type Pass = Callable[[BellmanOperator, Scales, Result], tuple[Result, Array]]


def refine(
    operator: BellmanOperator,
    solve_pass: Pass,
    start: Result,
    floor: Array,
    max_iter: Array,
    from_scratch: bool = False,
) -> Result:
    """Run passes in the lanes of `start` that are `RUNNING`, from values of 0.

    With `from_scratch`, a pass forgets the values of the states that are not settled.
    """

    def anchor_of(value: Array, settled: Array) -> Array:
        return jnp.where(settled, value, 0) if from_scratch else value

    def body(state: tuple[Result, Array, Array, Array]) -> tuple[Result, Array, Array, Array]:
        old, settled, rewards, last = state
        running = old.status == RUNNING
        scales = Scales(anchor_of(old.value, settled), settled, floor, corrects=last < jnp.inf)
        own = _holding(operator, settled, rewards)
        if operator.risk is not None:
            own = own._replace(anchor=jnp.where(scales.corrects, scales.anchor, 0))
        new, resolved = solve_pass(own, scales, old)
        kept = settled | ~running
        value = jnp.where(kept, old.value, scales.anchor + new.value)
        advantage = jnp.where(kept[:, None], old.advantage, new.advantage)
        resting = select(kept, old.resting, new.resting)
        # The first pass proves the bound. A later one adds to it what it changes.
        first = running & ~scales.corrects
        bound = jnp.where(first, new.error_bound, old.error_bound + max_norm(value - old.value))

        settled = kept | (scales.own(new.value) >= resolved)
        again = running & (new.status == CONVERGED) & ~settled.all(0) & (resolved < last / 2)
        room = new.iterations + 1 < max_iter  # for the backup below, and one more
        status = jnp.where(again, jnp.where(room, RUNNING, MAX_ITER), new.status)
        again &= room
        rewards = when(
            again, lambda _: _shaped_rewards(operator, anchor_of(value, settled), settled), rewards
        )
        ending = select(running, (new.iterations + again, status), (old.iterations, old.status))
        return Result(value, advantage, bound, *ending, resting=resting), settled, rewards, resolved

    terminal = False if operator.terminal is None else operator.terminal
    if operator.terminal is not None:
        start = start._replace(value=jnp.where(terminal, operator.terminal_value, start.value))
    rewards = jnp.broadcast_to(operator.rewards, start.advantage.shape)
    state = start, jnp.broadcast_to(terminal, start.value.shape), rewards, start.error_bound
    return loop(lambda state: state[0].status == RUNNING, body, state)[0]


def _holding(operator: BellmanOperator, settled: Array, rewards: Array) -> BellmanOperator:
    """The operator with these rewards, in which the episode ends in every settled state."""
    (least, most, uniform), holds = operator.leaks, settled.any(0)
    return operator._replace(
        rewards=rewards,
        held=settled,
        leaks=Leaks(least, jnp.where(holds, 1.0, most), uniform & ~holds),
    )


def _shaped_rewards(operator: BellmanOperator, value: Array, settled: Array) -> Array:
    """Q − V, rounded only in proportion to the values next to each state.

    A settled state gets one action, which pays nothing.
    """
    change = operator.continuation * operator.next_change(value)
    advantage = change + (operator.rewards - operator.leak * value[:, None])
    nothing = (
        0.0 if operator.log_weights is None else -operator.pair_temperature * operator.log_weights
    )
    first = np.arange(advantage.shape[1])[:, None] == 0
    return jnp.where(
        settled[:, None], where(first, nothing, -np.inf).astype(value.dtype), advantage
    )
