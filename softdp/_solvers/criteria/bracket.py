"""At γ = 1, policy iteration finds V, and further runs of it bracket V* (docs/mathematics.md).

The runs are one loop. The first finds V. The next two find corrections that make it a lower and an
upper bound, with its advantages as rewards, less or plus a tiny amount. Long episodes add that
amount up, so if the bracket is too wide, further pairs of runs try smaller amounts.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from softdp._backend.kernels import max_norm, scatter_add, take
from softdp._core.loops import loop, select, when
from softdp._core.precision import precision
from softdp._core.status import CONVERGED, INVALID, RUNNING
from softdp._expectations.mean import MeanOfChanges
from softdp._linear.gauss_seidel import GaussSeidel
from softdp._linear.system import Solvers
from softdp._solvers import driver
from softdp._solvers.bellman import RESIDUAL_ROUNDINGS, TYPICAL_ROUNDINGS, BellmanOperator
from softdp._solvers.criteria.structure import FREE_ROUNDINGS, Structure
from softdp._solvers.criteria.total import Notes, Total, greedy, residual_of, safely
from softdp._solvers.driver import State
from softdp._solvers.graph import Graph, by_component
from softdp._solvers.methods.policy_iteration import PolicyIteration
from softdp._solvers.values import Centred

MARGIN_ROUNDINGS = 3  # of a correction's residual: one for the check, and room to solve
LEVEL_SHARE = 2.0**-12  # of the residual that would do, since it adds up along a free loop
ROUGH_GUESS = 1e-3  # the relative change at which the sweeps towards a correction stop
USELESS = 10  # a bracket is tried again if it is this many times the worst linear error
NARROWEST, WIDENING = 2.0**10, 8  # the first `band` in roundings of V, and its growth at each try


class Search(NamedTuple):
    """What the runs of one pass share."""

    operator: BellmanOperator
    structure: Structure
    solvers: Solvers
    rest: Array  # [S, L]: 0 where a state may rest, and otherwise −inf
    max_iter: Array
    least: Array  # the largest |V*| is at least about this
    bonus: Array  # see `Scales`
    tol: Array | None


class Bracket(NamedTuple):
    """The answer, and what is proved about it so far."""

    answer: State[Notes]
    advantage: Array  # [S, A, L] at `level`, which is V made equal within each free loop
    advantage_error: Array  # [S, A, L]
    level: Array
    error: Array  # of a residual at `level`
    distances: Array  # [2, L]: V − V* and V* − V are at most these
    last: Notes  # of the last run, which may have met a loop that gains
    ceiling: Array  # see `_ceiling`; it is only found for a second try
    band: Array  # the width that a further try aims for, or 0; states this near the ceiling take it
    tried: Array  # the lane took part in the last run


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
            policy = safely(Graph(operator, search.solvers), policy, old.notes.policy)[0]
            new = old._replace(backup=backup, notes=Notes.start(policy, value))
            return select(wanted & jnp.isfinite(max_norm(value)), new, old)

        state = when(wanted, guess, state)
    return state


def bracketed(search: Search, start: State[Notes], proves: Array) -> Bracket:
    """Solve, and in the lanes that need a proof, bound the error from both sides."""
    operator, structure, zero = search.operator, search.structure, search.operator.zeros()
    figures, held = precision(zero.dtype), operator.held
    assert held is not None

    def wanted(old: Bracket, number: Array) -> Array:
        """The lanes that take part in the run with this number, if it is not the first."""
        answer, width = old.answer, old.distances.max(0)
        size = answer.backup.value.magnitude() + search.least + search.bonus
        goal = USELESS * figures.worst_linear_error * size
        goal = goal if search.tol is None else jnp.minimum(goal, search.tol)
        diverges = (old.band > 0) & old.last.gaining.any(0) & (old.ceiling == jnp.inf)
        hopeful = (old.band < WIDENING * size) & ~diverges
        retries = hopeful & (width > jnp.maximum(goal, WIDENING * old.band))
        unfinished = proves & (answer.status == CONVERGED) & (answer.iterations < search.max_iter)
        return unfinished & ((number <= 2) | retries | (number % 2 == 0) & old.tried)

    def run(carry: tuple[Bracket, Array]) -> tuple[Bracket, Array]:
        old, number = carry
        first, answer, again = number == 0, old.answer, (number > 0) & wanted(*carry)
        sign = jnp.where(first, 0, 1 - 2 * (number % 2)).astype(zero.dtype)
        old = when((number > 2) & (sign < 0), lambda x: _widened(search, x, again), old)
        room = jnp.where(old.band > 0, operator.rounding(WIDENING * old.band, zero), old.error)
        margin, headroom = MARGIN_ROUNDINGS * room, old.ceiling - old.level
        capped = (headroom <= old.band) & (sign > 0) & ~held
        rewards = old.advantage + sign * old.advantage_error
        rewards = jnp.where(capped[:, None] & operator.allowed, headroom[:, None], rewards)
        # Within a free loop the level is constant, so an advantage is exactly the reward.
        internal = structure.internal & ~capped[:, None]
        inside = operator.rewards + jnp.minimum(sign * margin, 0)
        rewards = jnp.where(internal, inside, rewards + sign * margin)
        own = operator._replace(
            rewards=jnp.where(first, operator.rewards, rewards), held=held | capped
        )
        rest = search.rest - old.level + sign * margin
        enough = room * jnp.where(internal.any((0, 1)) & (sign > 0), LEVEL_SHARE, 1)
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
        floor = first * search.least + search.bonus
        criterion = Total(own, Graph(own, search.solvers), rest, sign >= 0, enough, floor)
        method = PolicyIteration(search.solvers)
        state = driver.run(_by_changes(own), criterion, method, state, search.max_iter)

        found = state.backup.value.offset + state.backup.value.rest
        level = jnp.where(sign < 0, found, by_component(structure.labels, found))
        centred = Centred.of(zero, level)
        advantage = own.advantage(centred)
        taken = residual_of(own, state.notes.policy, advantage, rest - level)
        leaving = own.with_maximum(
            lambda maximum: maximum(jnp.where(internal, -jnp.inf, advantage))
        )
        error = operator.rounding(centred.magnitude(), max_norm(taken) + margin)
        least = jnp.maximum(error, jnp.finfo(zero.dtype).tiny / figures.roundoff**2)  # no underflow
        solved = old._replace(answer=state, advantage=advantage, level=level, error=least)
        solved = solved._replace(advantage_error=least + operator.zeros(2))

        # Without the margin, T_πL > L makes L a lower bound, and TU < U makes U an upper one.
        worst = jnp.where(sign < 0, -taken, jnp.maximum(leaving, rest - level)).max(0)
        value = answer.backup.value.offset + answer.backup.value.rest
        distance = jnp.where(structure.lost, 0, sign * ((old.level - value) + level)).max(0)
        distance = jnp.where(worst + error < margin, distance, jnp.inf)
        checked = old._replace(
            answer=answer._replace(iterations=state.iterations),
            distances=old.distances.at[(sign > 0).astype(np.int32)].min(distance),
            last=state.notes,
        )
        return select(first, solved, select(again, checked, old))._replace(tried=again), number + 1

    unknown, nothing = jnp.asarray(zero + jnp.inf), jnp.asarray(zero)
    arrays = (
        operator.zeros(2),
        operator.zeros(2),
        operator.zeros(1),
        nothing,
        jnp.stack([unknown] * 2),
    )
    first = Bracket(start, *arrays, start.notes, unknown, nothing, nothing > 0)
    return loop(lambda carry: (carry[1] == 0) | wanted(*carry), run, (first, jnp.int32(0)))[0]


def _by_changes(operator: BellmanOperator) -> BellmanOperator:
    """The operator whose backups round least, if its format makes that cheap."""
    sparse = operator.kernel.entries is not None
    return operator._replace(expectation=MeanOfChanges()) if sparse else operator


def _widened(search: Search, old: Bracket, wanted: Array) -> Bracket:
    """Prepare a further try, with advantages whose errors follow the changes of V in one step."""
    operator, level = search.operator, old.level
    size = old.answer.backup.value.magnitude() + search.least + search.bonus
    band = jnp.maximum(WIDENING * old.band, NARROWEST * precision(level.dtype).roundoff * size)
    new = old._replace(ceiling=_ceiling(search), band=band)
    if operator.kernel.entries is not None:
        pairs, successors, probs = map(jnp.asarray, operator.kernel.entries())
        steps = take(level, successors) - take(level, pairs // old.advantage.shape[1])
        flat = operator.zeros(2).reshape(-1, len(band))
        sizes = scatter_add(flat, pairs, probs[:, None] * jnp.abs(steps)).reshape(
            old.advantage.shape
        )
        sizes += jnp.where(operator.allowed, jnp.abs(operator.rewards), 0)
        sizes += operator.leak * jnp.abs(level)[:, None]
        new = new._replace(
            advantage=_by_changes(operator).advantage(Centred(0 * band, level, size)),
            advantage_error=operator.roundoff
            * (operator.value_roundings + RESIDUAL_ROUNDINGS)
            * sizes,
        )
    return select(wanted, new, old)


def _ceiling(search: Search) -> Array:
    """A number that no value exceeds, or inf. There is one if only a last step can gain.

    An upper bound fails where ties can put off the end for longer than the precision resolves, or
    where a loop costs less than the rounding of the largest value. Such states may take this one.
    """
    operator, internal = search.operator, search.structure.internal
    leaves = operator.allowed & ~internal
    over = ~(leaves & (operator.continuation > 0)).any(1) & ~by_component(
        search.structure.labels, leaves.any(1) & internal.any(1)
    )
    rewards = jnp.where(leaves, operator.rewards, -jnp.inf)
    last = jnp.where(over, jnp.maximum(operator.maximum(rewards + operator.zeros()), 0), 0)
    ending = operator.leak + Graph(operator, search.solvers).chance_of(over)
    prizes = operator.continuation * operator.next_value(last)
    bonus = 2 * operator.alpha * operator.largest_bonus
    gains = jnp.where((ending > 0) & leaves, (jnp.maximum(rewards, 0) + prizes + bonus) / ending, 0)
    margin = 1 + TYPICAL_ROUNDINGS * operator.value_roundings * operator.roundoff
    most = margin * jnp.maximum(jnp.where(over[:, None], 0, gains).max((0, 1)), last.max(0))
    slack = FREE_ROUNDINGS * operator.roundoff * operator.temperature
    holds = over | (operator.maximum(rewards + prizes - most * ending) <= -slack)
    return jnp.where(holds.all(0), margin * most + bonus, jnp.inf)
