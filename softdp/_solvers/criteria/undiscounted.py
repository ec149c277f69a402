"""An undiscounted model is solved, and its answer then bracketed (docs/mathematics.md).

The three runs of policy iteration are one loop. The first finds V. The other two find corrections
that make it a lower and an upper bound, with its advantages as rewards, less or plus a tiny amount.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from softdp._backend.kernels import largest, max_norm, total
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
from softdp._linear.gauss_seidel import GaussSeidel
from softdp._linear.system import Solvers
from softdp._solvers import driver
from softdp._solvers.bellman import BellmanOperator
from softdp._solvers.certificate import FINAL_ROUNDINGS, within
from softdp._solvers.criteria.structure import FREE_ROUNDINGS, Structure, analyse
from softdp._solvers.criteria.total import Notes, Total, greedy, residual_of, safely
from softdp._solvers.driver import State
from softdp._solvers.graph import Graph, best_action, by_component
from softdp._solvers.methods.policy_iteration import PolicyIteration
from softdp._solvers.refinement import Scales, refine
from softdp._solvers.task import Result, Settings
from softdp._solvers.values import Centred

BONUS_ROUNDINGS = 4  # of a residual: one for the advantages, one for the check, and room to solve
LEVEL_SHARE = 2.0**-12  # of the residual that would do, since it adds up along a free loop
ROUGH_GUESS = 1e-3  # the relative change at which the sweeps towards a correction stop
TIE_ROUNDINGS = 32  # of V
BACKUPS, BACKUPS_PER_STATE = 4000, 8  # the default `max_iter`; news crosses a state a backup


class Search(NamedTuple):
    """What the runs of one pass share."""

    operator: BellmanOperator
    graph: Graph
    structure: Structure
    solvers: Solvers
    rest: Array  # [S, L]: 0 where a state may rest, and otherwise −inf
    max_iter: Array
    least: Array  # the largest |V*| is at least about this
    bonus: Array  # see `Scales`


class Bracket(NamedTuple):
    """The answer, and what is proved about it so far."""

    answer: State[Notes]
    advantage: Array  # [S, A, L] at `level`, which is V made equal within each free loop
    level: Array
    error: Array  # of those advantages
    distances: Array  # [2, L]: V − V* and V* − V are at most these
    gaining: Array  # [S, L]: where the upper bound met a loop that gains


def _guessed(search: Search, state: State[Notes], rough: Array) -> State[Notes]:
    """In a nearly acyclic model, start from the values and the policy that ordered sweeps find."""
    operator, running = search.operator, state.status == RUNNING
    for order in (x for x in search.solvers.prepared if isinstance(x, GaussSeidel)):
        wanted = running & (operator.alpha == 0) & (order.length > 0)

        def guess(
            old: State[Notes], order: GaussSeidel = order, wanted: Array = wanted
        ) -> State[Notes]:
            goal = jnp.where(rough, ROUGH_GUESS, precision(operator.alpha.dtype).roundoff)
            arrays = operator.rewards, operator.continuation + operator.zeros(2), search.rest
            value = order.maximise(*arrays, goal.astype(search.rest.dtype), wanted)
            backup = operator.backup(Centred.of(operator.zeros(), value))
            policy = greedy(operator, backup.advantage, search.rest >= value)
            policy = safely(search.graph, policy, old.notes.policy)[0]
            new = old._replace(backup=backup, notes=Notes.start(policy, value))
            return select(wanted & jnp.isfinite(max_norm(value)), new, old)

        state = when(wanted, guess, state)
    return state


def _bracketed(search: Search, start: State[Notes], proves: Array) -> Bracket:
    """Solve, and in the lanes that need a proof, bound the error from both sides."""
    operator, structure, zero = search.operator, search.structure, search.operator.zeros()

    def run(old: Bracket, sign: Array) -> tuple[Bracket, None]:
        first, answer = sign == 0, old.answer
        again = (
            ~first & proves & (answer.status == CONVERGED) & (answer.iterations < search.max_iter)
        )
        # Within a free loop the level is constant, so an advantage is exactly the reward.
        bonus = sign * BONUS_ROUNDINGS * old.error
        rewards = jnp.where(
            structure.internal, operator.rewards + jnp.minimum(bonus, 0), old.advantage + bonus
        )
        own = operator._replace(rewards=jnp.where(first, operator.rewards, rewards))
        rest, enough = search.rest - old.level + bonus, jnp.where(first, 0, old.error)
        enough *= jnp.where(structure.internal.any((0, 1)) & (sign > 0), LEVEL_SHARE, 1)
        notes = Notes.start(answer.notes.policy, operator.zeros(1))
        status = jnp.where(first, answer.status, jnp.where(again, RUNNING, INVALID))
        state = State.start(
            own, Centred(zero, operator.zeros(1), zero), notes, answer.iterations, status
        )
        state = when(
            sign >= 0,
            lambda x: _guessed(search._replace(operator=own, rest=rest), x, ~first),
            state,
        )
        criterion = Total(
            own, search.graph, rest, sign >= 0, enough, first * search.least + search.bonus
        )
        state = driver.run(own, criterion, PolicyIteration(search.solvers), state, search.max_iter)

        found = state.backup.value.offset + state.backup.value.rest
        level = jnp.where(sign < 0, found, by_component(structure.labels, found))
        centred = Centred.of(zero, level)
        advantage = own.advantage(centred)
        taken = residual_of(own, state.notes.policy, advantage, rest - level)
        leaving = own.with_maximum(
            lambda maximum: maximum(jnp.where(structure.internal, -jnp.inf, advantage))
        )
        error = operator.rounding(centred.magnitude(), max_norm(taken) + jnp.abs(bonus))
        least = (
            jnp.finfo(zero.dtype).tiny / precision(zero.dtype).roundoff ** 2
        )  # so nothing underflows
        solved = old._replace(
            answer=state, advantage=advantage, level=level, error=jnp.maximum(error, least)
        )

        # Without the bonus, T_πL > L makes L a lower bound, and TU < U makes U an upper one.
        worst = jnp.where(sign < 0, -taken, jnp.maximum(leaving, rest - level)).max(0)
        proved = again & (worst + error + old.error < jnp.abs(bonus))
        value = answer.backup.value.offset + answer.backup.value.rest
        distance = jnp.where(structure.lost, 0, sign * ((old.level - value) + level)).max(0)
        distances = old.distances.at[(sign > 0).astype(np.int32)].set(
            jnp.where(proved, distance, jnp.inf)
        )
        checked = old._replace(
            answer=answer._replace(iterations=state.iterations),
            distances=distances,
            gaining=state.notes.gaining,
        )
        return select(first, solved, checked), None

    unproved = jnp.full((2, len(zero)), jnp.inf, zero.dtype)
    first = Bracket(
        start,
        operator.zeros(2),
        operator.zeros(1),
        jnp.asarray(zero),
        unproved,
        start.notes.gaining,
    )
    return lax.scan(run, first, jnp.array([0, -1, 1], zero.dtype))[0]


def _ceiling(search: Search) -> Array:
    """A number that no value exceeds, or inf. There is one if only a last step can gain.

    It stands in for the upper bracket where ties can put off the end for longer than the precision
    resolves, or where a loop costs less than the rounding of the largest value.
    """
    operator, internal, graph = search.operator, search.structure.internal, search.graph
    leaves = operator.allowed & ~internal
    over = ~(leaves & (operator.continuation > 0)).any(1) & ~by_component(
        search.structure.labels, leaves.any(1) & internal.any(1)
    )
    ending = jnp.where(over[:, None], 1, operator.leak + graph.chance_of(over))
    rewards = jnp.where(leaves, operator.rewards, -jnp.inf)
    last = jnp.maximum(jnp.where(over, operator.maximum(rewards + operator.zeros()), 0).max(0), 0)
    gains = jnp.maximum(rewards, 0) + 2 * operator.alpha * operator.largest_bonus
    most = 2 * jnp.where((ending > 0) & leaves, gains / ending, 0).max((0, 1))
    slack = FREE_ROUNDINGS * operator.roundoff * operator.temperature
    holds = over | (operator.maximum(rewards - most * ending) <= -slack)
    return jnp.where(holds.all(0), most + 2 * last, jnp.inf)


def solve(operator: BellmanOperator, settings: Settings, start: Result, solvers: Solvers) -> Result:
    """Solve the lanes of `start` that are `RUNNING`."""
    zero, tol, figures = operator.zeros(), settings.tol, precision(start.value.dtype)
    roundoff = figures.roundoff
    most = jnp.asarray(BACKUPS + BACKUPS_PER_STATE * len(start.value), np.int32)
    structure = analyse(operator, Graph(operator, solvers), start.status == RUNNING)
    # A lost state may stop at any time. It is solved only to prove that none of its loops gains.
    may_rest, allowed = structure.internal.any(1) | structure.lost, operator.allowed
    operator = operator._replace(rewards=jnp.where(structure.usable, operator.rewards, -jnp.inf))
    # A state is worth exactly 0 if it can do nothing but rest, and a lost one is worth −inf.
    leaves = (operator.allowed & ~structure.internal).any(1)
    known = structure.lost | ~by_component(structure.labels, leaves)

    def solve_pass(own: BellmanOperator, scales: Scales, old: Result) -> tuple[Result, Array]:
        rest = jnp.where(may_rest & ~scales.settled, 0, -jnp.inf).astype(zero.dtype)
        max_iter = old.iterations + most if settings.max_iter is None else settings.max_iter
        step = max_norm(own.maximum(own.rewards + own.zeros()))  # if it is 0, so is every value
        least = jnp.where(step > 0, step / 2, own.smallest_reward())
        search = Search(
            own, Graph(own, solvers), structure, solvers, rest, max_iter, least, scales.bonus
        )
        policy = jnp.where(scales.settled[:, None], best_action(own.rewards), structure.policy)
        notes = Notes.start(policy.astype(zero.dtype), own.zeros(1))._replace(
            gaining=structure.unbounded
        )
        status = jnp.where(old.status == RUNNING, RUNNING, INVALID)
        status = jnp.where(structure.unbounded.any(0), DIVERGED, status)
        state = State.start(own, Centred(zero, own.zeros(1), zero), notes, old.iterations, status)
        bracket = _bracketed(search, state, ~scales.corrects)

        state, (below, above) = bracket.answer, bracket.distances
        centred, policy = state.backup.value, state.notes.policy
        value, capped = centred.offset + centred.rest, state.iterations >= max_iter
        unproved = (state.status == CONVERGED) & ~scales.corrects & (above == jnp.inf)
        roof = lambda x: jnp.where(unproved, _ceiling(search) - value.min(0), x)  # noqa: E731
        bound = jnp.maximum(jnp.maximum(below, when(unproved & ~capped, roof, above)), 0)
        bound = (
            bound * (1 + FINAL_ROUNDINGS * roundoff)
            + FINAL_ROUNDINGS * own.roundoff * centred.magnitude()
        )
        failed = (state.status == CONVERGED) & ~scales.corrects & (bound == jnp.inf)
        gaining = state.notes.gaining | structure.unbounded | (failed & bracket.gaining)
        status = first_that_holds(
            (gaining.any(0), DIVERGED), (failed, MAX_ITER), otherwise=state.status
        )

        advantage = state.backup.advantage - state.backup.residual[:, None]
        tie = TIE_ROUNDINGS * roundoff * centred.magnitude()
        resting = total(policy, 1) == 0
        bound += max_norm(jnp.where(resting, value, 0))
        value, advantage = own.finish(jnp.where(resting, 0, value), advantage, tie)
        # The action known to end wins its ties, by a margin that `policy` does not notice.
        taken = jnp.where(resting[:, None], structure.internal, policy > 0)
        ranked = jnp.where(taken, 0, jnp.minimum(advantage, -2 * jnp.finfo(zero.dtype).tiny))
        advantage = jnp.where(own.pair_temperature == 0, ranked, advantage)
        resolved = (centred.magnitude() + least + scales.bonus) / figures.resolved_range
        resolved, value = jnp.where(step > 0, resolved, 0), jnp.where(step > 0, value, 0)
        unpaid = (
            operator.last_states()
            & (operator.temperature == 0)
            & (largest(operator.rewards, 1) == 0)
        )
        resolved, value = jnp.where(known | unpaid, 0, resolved), jnp.where(unpaid, 0, value)
        if tol is not None:  # a bracket settles every state
            resolved = jnp.where(unproved | scales.corrects, resolved, 0)
        value = jnp.where(gaining, jnp.inf, value)
        return Result(value, advantage, bound, state.iterations, status, resting=resting), resolved

    result = refine(operator, solve_pass, start, operator.least_steps(), settings.max_iter, True)
    lost = structure.lost & (result.value < jnp.inf)
    status = result.status
    if tol is not None:
        status = jnp.where(
            (status == CONVERGED) & (result.error_bound > within(tol)), PRECISION_LIMIT, status
        )
    assert result.resting is not None
    return result._replace(
        value=jnp.where(lost, -jnp.inf, result.value),
        advantage=jnp.where(lost[:, None], jnp.where(allowed, 0, -jnp.inf), result.advantage),
        error_bound=jnp.where(result.error_bound < jnp.inf, result.error_bound, jnp.inf),
        status=status,
        resting=(result.resting | lost) & (result.status == CONVERGED),
    )
