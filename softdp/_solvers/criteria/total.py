"""At γ = 1 the total reward is maximised over the policies that end (docs/mathematics.md).

A small residual proves nothing here, because a loop that pays nothing holds any value in place.
So V is always the value of a policy that ends, and an action is replaced only by a better one.
Staying in such a loop for ever counts as ending with 0, which is called resting.
"""

import dataclasses
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from softdp._backend.kernels import largest, materialised, max_norm, total
from softdp._core.loops import select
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
from softdp._solvers import driver, graph
from softdp._solvers.bellman import BellmanOperator, Centred
from softdp._solvers.certificate import FINAL_ROUNDINGS, within
from softdp._solvers.driver import Method, State, Verdict
from softdp._solvers.refinement import Scales, least_resolved, refine
from softdp._solvers.task import Result, Settings
from softdp._transitions.base import Choice

MARGIN = 8  # an action must beat the current one by this many times the error of V
CLEAR_GAIN = 64  # margins; a loop that gains this much is no artefact of rounding
RUNAWAY = 1e-3  # values whose margin hides this share of a step's reward have run away
CALM = 1e-2  # a flat residual counts only if the last step moved V by less than this share
MOST_DOUBTS = 3  # steps in a row that may be beyond the linear solver or the precision
BRACKET_ROUNDINGS = 128  # of V, in the reward that is added and removed to bracket it
TIE_ROUNDINGS = 32  # of V
BACKUPS, BACKUPS_PER_STATE = 4000, 8  # the default `max_iter`; news crosses a state a backup


class Notes(NamedTuple):
    """The current policy, and how the search is going."""

    policy: Array  # [S, A, L]; a resting state has a row of zeros
    value: Array  # [S, L], before the last step
    doubts: Array
    settled: Array  # the last backup found nothing to improve


@dataclasses.dataclass(frozen=True)
class Total:
    """Improve the policy where that is safe, and stop once nothing is left to improve."""

    operator: BellmanOperator
    restful: Array  # [S, L]: the states that may rest

    def judge(self, state: State[Notes], exactness: Array) -> tuple[Verdict, Notes]:
        operator, old, running = self.operator, state.notes, state.status == RUNNING
        alpha, regulariser, log_weights = (
            operator.temperature,
            operator.regulariser,
            operator.log_weights,
        )
        centred, _, best = state.backup
        value, advantage = centred.offset + centred.rest, state.backup.advantage
        advantage, eps = materialised(advantage), 2 * precision(value.dtype).roundoff

        def residual_of(policy: Array) -> Array:
            own = regulariser.policy_value(
                policy, advantage, operator.pair_temperature, log_weights, 1
            )
            return jnp.where(total(policy, 1) > 0, own, -value)

        own, rests = residual_of(old.policy), self.restful & (-value > best)
        gain, error = jnp.where(rests, -value, best) - own, max_norm(own)
        scale = centred.magnitude() + operator.alpha
        margin = MARGIN * (eps * scale + error)
        soft = regulariser.policy(advantage, operator.pair_temperature, log_weights, 1)
        greedy = (
            jnp.where(operator.pair_temperature > 0, soft, graph.best_action(advantage))
            * ~rests[:, None]
        )
        # A soft policy follows its values continuously, once they are those of a policy.
        follows = (alpha > margin) & (total(old.policy, 1) > 0) & (error <= eps**0.5 * scale)
        switch = running & ((gain > margin) | follows)
        policy = jnp.where(switch[:, None], greedy, old.policy)

        # A switch that closes a loop proves that the loop gains, unless the gain is rounding.
        # A soft policy gives up its exits for nothing less.
        ends = graph.attractor(operator, (policy > 0) & running, total(policy, 1) == 0)[0]
        policy = jnp.where(ends[:, None], policy, old.policy)
        gains = jnp.maximum(gain, alpha) > CLEAR_GAIN * margin
        gains |= gain + margin > RUNAWAY * operator.largest_step()
        left = jnp.where(ends, gain, 0).max(0)
        flat = (2 * left <= MARGIN * margin) & (error <= 2 * operator.rounding(scale, error))
        calm = max_norm(value - old.value) <= CALM * scale
        doubts = jnp.where((exactness == 0) | (flat & ~calm), old.doubts + 1, 0)
        settled = flat & calm & (exactness > 0) & (left <= margin)
        status = first_that_holds(
            ((switch & ~ends & gains).any(0) | ~jnp.isfinite(scale), DIVERGED),
            (settled & old.settled, CONVERGED),  # the step between the two polishes V
            (doubts > MOST_DOUBTS, MAX_ITER),
            otherwise=RUNNING,
        )
        kept = operator.continuation
        verdict = Verdict(status, lambda: (Choice.of(policy * kept), residual_of(policy)))
        return verdict, select(running, Notes(policy, value, doubts, settled), old)


def _bracketed(
    operator: BellmanOperator, method: Method, start: State[Notes], restful: Array, max_iter: Array
) -> tuple[State[Notes], Array]:
    """The solution, and its bound from solving again with a tiny reward added, and removed."""

    def run(carry: tuple[State[Notes], Array], sign: Array) -> tuple[tuple, tuple[Array, Array]]:
        answer, bonus = carry
        shifted = operator._replace(rewards=operator.rewards + sign * bonus)
        again = (sign != 0) & (answer.status == CONVERGED) & (answer.iterations < max_iter)
        state = answer._replace(
            status=jnp.where(again, RUNNING, answer.status),
            notes=answer.notes._replace(settled=again),
        )
        state = driver.run(shifted, Total(shifted, restful & (sign == 0)), method, state, max_iter)
        value, residual = state.backup.value, state.backup.residual - sign * bonus
        rounding = operator.rounding(value.magnitude(), max_norm(residual) + jnp.abs(sign) * bonus)
        # TU < U makes U an upper bound, and TL > L makes L a lower one.
        proved = again & ((sign * residual).max(0) + rounding < 0)
        roundings = BRACKET_ROUNDINGS * operator.roundoff * (value.magnitude() + operator.alpha)
        answer = select(sign == 0, state, answer._replace(iterations=state.iterations))
        bonus = jnp.where(sign == 0, 4 * rounding + roundings, bonus)
        return (answer, bonus), (value.offset + value.rest, proved)

    signs = jnp.array([0, 1, -1], operator.alpha.dtype)
    (answer, _), ((value, upper, lower), proved) = lax.scan(run, (start, operator.zeros()), signs)
    bound = jnp.maximum(upper - value, value - lower).max(0)
    bound += FINAL_ROUNDINGS * operator.roundoff * max_norm(value)
    return answer, jnp.where(proved[1] & proved[2], bound, jnp.inf)


def _has_no_limit(operator: BellmanOperator, state: State[Notes], suspects: Array) -> Array:
    """In each lane, whether a loop through these `[S, L]` states may be worth more than V.

    Such a loop loses nothing against V, and some step of it pays. At α = 0 it passes through a
    negative value, so its rewards cancel. Above, it has a choice that the policy has all but given
    up: making that choice ever rarer earns ever more entropy.
    """
    alpha, value, advantage = operator.temperature, state.backup.value, state.backup.advantage
    slack = 2 * MARGIN * operator.rounding(value.magnitude() + operator.alpha, operator.zeros())
    policy = operator.regulariser.policy(
        advantage, operator.pair_temperature, operator.log_weights, 1
    )
    given_up = (operator.allowed & (operator.pair_temperature * policy <= slack)).any(1)
    has_choice = total(operator.allowed.astype(np.int32), 1) > 1
    negative = (value.offset + value.rest < -slack) & (state.status == CONVERGED)
    targets = suspects & jnp.where(alpha > 0, has_choice & given_up, negative)
    usable = graph.lasting_actions(operator, advantage, slack, targets)
    pay = operator.maximum(jnp.where(usable, operator.rewards, -jnp.inf))
    return (pay > -MARGIN * operator.roundoff * alpha).any(0)


def solve(operator: BellmanOperator, settings: Settings, start: Result, method: Method) -> Result:
    """Solve the lanes of `start` that are `RUNNING`."""
    zero, tol, roundoff = operator.zeros(), settings.tol, precision(start.value.dtype).roundoff
    most = jnp.asarray(BACKUPS + BACKUPS_PER_STATE * len(start.value), np.int32)
    max_iter = most if settings.max_iter is None else settings.max_iter

    def solve_pass(own: BellmanOperator, scales: Scales, old: Result) -> tuple[Result, Array]:
        running, nowhere = old.status == RUNNING, own.zeros(1) > 0
        restful, resting_action = graph.resting_places(own, MARGIN * roundoff * own.alpha)
        ends, policy = graph.attractor(own, own.allowed & running, nowhere, restful)
        notes = Notes(policy.astype(zero.dtype), own.zeros(1), zero, zero > 0)
        status = jnp.where(running, jnp.where(ends.all(0), RUNNING, DIVERGED), INVALID)
        state = State.start(own, Centred(zero, own.zeros(1), zero), notes, old.iterations, status)
        state, bound = _bracketed(own, method, state, restful, max_iter)

        (centred, _, residual), policy = state.backup, state.notes.policy
        value, unproved = centred.offset + centred.rest, running & (bound == jnp.inf)
        resolved = least_resolved(zero, centred.magnitude())
        status = first_that_holds(
            (_has_no_limit(own, state, unproved & (scales.own(value) >= resolved)), DIVERGED),
            (unproved & (state.status == CONVERGED) & (state.iterations >= max_iter), MAX_ITER),
            otherwise=state.status,
        )
        advantage = state.backup.advantage - residual[:, None]
        tie = TIE_ROUNDINGS * roundoff * centred.magnitude()
        value, advantage = own.finish(value, advantage, tie)
        # The action known to end wins its ties, by a margin that `policy` does not notice.
        taken = jnp.where((largest(policy, 1) == 0)[:, None], resting_action, policy > 0)
        ranked = jnp.where(taken, 0, jnp.minimum(advantage, -2 * jnp.finfo(zero.dtype).tiny))
        advantage = jnp.where(own.pair_temperature == 0, ranked, advantage)
        if tol is not None:  # a bound that is proved settles every state
            resolved = jnp.where(unproved | scales.corrects, resolved, 0)
        return Result(value, advantage, bound, state.iterations, status), resolved

    assert settings.floors is not None
    result = refine(operator, solve_pass, start, settings.floors.smallest_reward, max_iter, True)
    if tol is None:
        return result
    short = (result.status == CONVERGED) & (result.error_bound > within(tol))
    status = jnp.where(short & (result.error_bound < jnp.inf), PRECISION_LIMIT, result.status)
    return result._replace(status=status)
