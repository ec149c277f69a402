"""An undiscounted model is analysed, solved and bracketed, in the passes of refinement."""

import jax.numpy as jnp
import numpy as np
from jax import Array

from softdp._backend.kernels import largest, max_norm, total
from softdp._core.checks import row_tolerance
from softdp._core.loops import select, when
from softdp._core.precision import precision
from softdp._core.status import (
    CONVERGED,
    DIVERGED,
    INVALID,
    MAX_ITER,
    PRECISION_LIMIT,
    RUNNING,
    first_that_holds,
)
from softdp._linear.system import Solvers
from softdp._solvers.bellman import BellmanOperator
from softdp._solvers.certificate import FINAL_ROUNDINGS, within
from softdp._solvers.criteria.bracket import Search, bracketed
from softdp._solvers.criteria.structure import analyse
from softdp._solvers.criteria.total import Notes
from softdp._solvers.driver import State
from softdp._solvers.graph import Graph, best_action, by_component
from softdp._solvers.refinement import Scales, refine
from softdp._solvers.task import Result, Settings
from softdp._solvers.values import Centred

TIE_ROUNDINGS = 32  # of V
BACKUPS, BACKUPS_PER_STATE = 4000, 8  # the default for a pass; news crosses a state a backup
RAREST_EXIT = 2.0**10  # roundings; a soft policy that stalls with rarer exits is giving them up


def solve(operator: BellmanOperator, settings: Settings, start: Result, solvers: Solvers) -> Result:
    """Solve the lanes of `start` that are `RUNNING`."""
    zero, tol, figures = operator.zeros(), settings.tol, precision(start.value.dtype)
    roundoff, tiny = figures.roundoff, jnp.finfo(zero.dtype).tiny
    most = jnp.asarray(BACKUPS + BACKUPS_PER_STATE * len(start.value), np.int32)
    exact = _without_prior_error(operator)
    structure = analyse(exact, Graph(operator, solvers), start.status == RUNNING)
    rewards = jnp.where(structure.internal.any(1, keepdims=True), exact.rewards, operator.rewards)
    # A lost state may stop at any time. It is solved only to prove that none of its loops gains.
    may_rest, allowed = structure.internal.any(1) | structure.lost, operator.allowed
    operator = operator._replace(rewards=jnp.where(structure.usable, rewards, -jnp.inf))
    # These states are worth exactly 0, since they can only rest, or end without a reward.
    idle = ~by_component(structure.labels, (operator.allowed & ~structure.internal).any(1))
    idle |= (
        operator.last_states() & (operator.temperature == 0) & (largest(operator.rewards, 1) == 0)
    )

    def solve_pass(own: BellmanOperator, scales: Scales, old: Result) -> tuple[Result, Array]:
        rest = jnp.where(may_rest & ~scales.settled, 0, -jnp.inf).astype(zero.dtype)
        max_iter = old.iterations + most if settings.max_iter is None else settings.max_iter
        step = max_norm(own.maximum(own.rewards + own.zeros()))  # if it is 0, so is every value
        least = jnp.where(step > 0, step / 2, own.smallest_reward())
        search = Search(own, structure, solvers, rest, max_iter, least, scales.bonus, tol)
        policy = jnp.where(scales.settled[:, None], best_action(own.rewards), structure.policy)
        notes = Notes.start(policy.astype(zero.dtype), own.zeros(1))
        unbounded = structure.unbounded & ~scales.settled
        status = jnp.where(old.status == RUNNING, RUNNING, INVALID)
        status = jnp.where(unbounded.any(0), DIVERGED, status)
        state = State.start(own, Centred(zero, own.zeros(1), zero), notes, old.iterations, status)
        proves = ~scales.corrects | (old.value == jnp.inf).any(0)  # a proof also finds tiny gains
        bracket = bracketed(search, state, proves)

        state, centred = bracket.answer, bracket.answer.backup.value
        value, policy = centred.offset + centred.rest, state.notes.policy
        bound = jnp.maximum(bracket.distances.max(0), 0) * (1 + FINAL_ROUNDINGS * roundoff)
        bound += FINAL_ROUNDINGS * own.roundoff * centred.magnitude()
        unproved = (state.status == CONVERGED) & proves & (bound == jnp.inf)
        status = first_that_holds(
            (unproved & (state.iterations >= max_iter), MAX_ITER),
            (unproved, PRECISION_LIMIT),
            otherwise=state.status,
        )
        resting = total(policy, 1) == 0
        bound += max_norm(jnp.where(resting, value, 0))
        value = jnp.where(resting | idle | (step == 0), 0, value)
        advantage = state.backup.advantage - state.backup.residual[:, None]
        value, advantage = own.finish(
            value, advantage, TIE_ROUNDINGS * roundoff * centred.magnitude()
        )
        # The action known to end wins its ties, by a margin that `policy` does not notice.
        taken = jnp.where(resting[:, None], structure.internal, policy > 0)
        ranked = jnp.where(taken, 0, jnp.minimum(advantage, -2 * tiny))
        advantage = jnp.where(own.pair_temperature == 0, ranked, advantage)
        needed = (centred.magnitude() + least + scales.bonus) / figures.resolved_range
        if tol is not None:  # a bracket that held at the first try settles every state
            needed = jnp.where((bracket.band > 0) | scales.corrects, needed, 0)
        needed = jnp.where(idle | structure.lost | (step == 0), 0, needed)
        result = Result(value, advantage, bound, state.iterations, status, resting=resting)

        last = select(unproved, bracket.last, state.notes)
        gaining = last.gaining | unbounded
        policy = jnp.where(unbounded[:, None], structure.internal, last.policy)
        stalled = (state.status == PRECISION_LIMIT) & (own.alpha > 0)

        def diverging(found: tuple[Result, Array]) -> tuple[Result, Array]:
            """Settle the states that can gain without limit, and leave the others to a new pass."""
            frequent = policy > RAREST_EXIT * roundoff
            trapped = ~Graph(own, solvers).attractor(frequent, resting)[0]
            looping = gaining | (stalled & trapped)
            moves, failed = own.allowed & (own.continuation > 0), looping.any(0)
            endless = Graph(own._replace(exit_prob=None, held=None), solvers)
            infinite, towards = endless.attractor(moves, looping)
            chosen = jnp.where(looping[:, None], policy > 0, towards)
            scores = jnp.where(chosen, 0, jnp.where(own.allowed, -1 / tiny**0.5, -jnp.inf))
            scores = jnp.where(
                (looping & ~unbounded & (own.temperature > 0))[:, None], advantage, scores
            )
            new = result._replace(
                value=jnp.where(infinite, jnp.inf, 0).astype(value.dtype),
                advantage=jnp.where(infinite[:, None], scores, 0).astype(value.dtype),
                error_bound=bound + jnp.inf,
                status=jnp.full_like(status, CONVERGED),
                resting=looping,
            )
            return select(failed, (new, needed + jnp.inf), found)

        return when(gaining.any(0) | stalled, diverging, (result, needed))

    result = refine(operator, solve_pass, start, operator.least_steps(), settings.max_iter, True)
    assert result.resting is not None
    infinite, status = result.value == jnp.inf, result.status
    lost, diverged = structure.lost & ~infinite, infinite.any(0)
    if tol is not None:
        status = jnp.where(
            (status == CONVERGED) & (result.error_bound > within(tol)), PRECISION_LIMIT, status
        )
    return result._replace(
        value=jnp.where(lost, -jnp.inf, result.value),
        advantage=jnp.where(lost[:, None], jnp.where(allowed, 0, -jnp.inf), result.advantage),
        error_bound=jnp.where(result.error_bound < jnp.inf, result.error_bound, jnp.inf),
        status=jnp.where(diverged, DIVERGED, status),
        resting=jnp.where(
            diverged,
            result.resting & infinite,
            (result.resting | lost) & (result.status == CONVERGED),
        ),
    )


def _without_prior_error(operator: BellmanOperator) -> BellmanOperator:
    """The operator as if each prior that sums to 1, up to float32 rounding, did so exactly.

    In a free loop, that rounding would otherwise add up to an infinite gain or loss.
    """
    error, logs = operator.prior_error, operator.log_weights
    if logs is not None:
        excess = total(jnp.where(operator.allowed, jnp.exp(logs), 0), 1) - 1
        rounded = jnp.abs(excess) <= row_tolerance(logs.shape[1])
        error = jnp.where(rounded, operator.temperature * jnp.log1p(excess), 0)
    return (
        operator if error is None else operator._replace(rewards=operator.rewards - error[:, None])
    )
