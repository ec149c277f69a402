"""For γ < 1, a lane is done once the certificate of a backup is good enough."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from softdp._backend.kernels import largest, materialised
from softdp._core.loops import select, when
from softdp._core.precision import precision
from softdp._core.status import (
    CONVERGED,
    DIVERGED,
    PAUSED,
    PRECISION_LIMIT,
    RUNNING,
    first_that_holds,
)
from softdp._solvers import driver
from softdp._solvers.bellman import TYPICAL_ROUNDINGS, UNDERFLOWS, BellmanOperator
from softdp._solvers.certificate import Certificate, certify, within
from softdp._solvers.driver import Method, State, Verdict
from softdp._solvers.refinement import Scales, least_resolved, refine
from softdp._solvers.task import Result, Settings
from softdp._solvers.values import Backup, Centred
from softdp._transitions.base import Choice

PROGRESS = 0.7  # a residual must shrink by this factor to count as smaller, despite its noise
CORRECTION_SHARE = 0.2  # of the promise; a correction aims no further, since it is a detour
PATIENCE = 2  # exact steps that may bring no progress at the level of rounding
NEGLIGIBLE_SLACK = 1 / 8  # of the rounding term; where `tol` is out of reach, this is the goal
PAUSE_SHARE = 4  # a pause forgets what a method learned, so it must come in this share of max_iter
# By default, a pass may take more backups than value iteration would need, up to a limit.
BACKUPS_PER_LIFETIME, FEWEST_BACKUPS, MOST_BACKUPS = 200, 2000, 10**7

type Stages = Sequence[tuple[Method, int | None]]  # methods in turn, each with its most backups


def default_max_iter(leak: Array) -> Array:
    """The limit on the backups of one pass, if the user sets none."""
    return (BACKUPS_PER_LIFETIME / leak).clip(FEWEST_BACKUPS, MOST_BACKUPS).astype(np.int32)


class Notes(NamedTuple):
    """What the last certificate said, and how the search is going."""

    shift: Array
    bound: Array
    noise: Array  # see `BellmanOperator.noise`
    unsolved: Array  # the size of the residual, as far as it may hide a tie
    resolved: Array  # see `least_resolved`
    best: Array  # the size of the last residual that counted as progress
    idle: Array  # the exactness of all the steps since then


@dataclasses.dataclass(frozen=True)
class Discounted:
    """Stop at `tol`, or else at the default accuracy or where rounding ends progress."""

    operator: BellmanOperator
    tol: Array | None
    max_iter: Array
    tightening: Array | None = None
    scales: Scales | None = None  # without them, the default accuracy is that of the largest value
    contracts: bool = False  # every step shrinks the residual, unless rounding prevents it
    stragglers: Array | None = None  # see `Settings`

    def judge(self, state: State[Notes], exactness: Array) -> tuple[Verdict, Notes]:
        operator, backup, old = self.operator, state.backup, state.notes
        # A state that is soon left would take a shift that is meant for the long episodes.
        shifts = True if self.scales is None else operator.leaks.uniform
        proof, leak = certify(operator, backup, shifts), operator.leaks.least
        figures, first = precision(leak.dtype), old.best == jnp.inf
        noisy, progress = proof.size <= proof.floor, proof.size < PROGRESS * old.best
        idle = old.idle + (exactness if self.contracts else exactness * noisy)
        best, idle = select(progress, (proof.size, operator.zeros()), (old.best, idle))
        stalled = idle >= PATIENCE
        # No residual shows that a row's sum is off by a rounding, which acts at every step.
        underflow = jnp.where(proof.scale > 0, UNDERFLOWS * jnp.finfo(leak.dtype).tiny, 0)
        unseen = (figures.roundoff * backup.value.radius + underflow) / leak
        resolved = least_resolved(proof.slack + unseen)

        if self.tol is None:
            goal, own = self._default_slack(state, proof)
            if not self.contracts:  # digits lost in noise get one step, since each costs so much
                polished = noisy & (first | (old.best <= proof.floor))
                stalled |= polished & ((resolved <= own) | (2 * proof.size <= proof.noise))
            converged = (proof.slack <= goal) | stalled
        else:
            room = within(self.tol) - proof.rounding
            goal = jnp.where(room > 0, room, NEGLIGIBLE_SLACK * proof.rounding)
            converged = proof.slack <= room
        if self.tightening is not None:
            spare = ~first & (state.iterations < self.max_iter)
            goal = jnp.where(converged & ~spare, goal, self.tightening * goal)
        status = first_that_holds(
            (~jnp.isfinite(proof.bound), DIVERGED),
            ((proof.slack > goal) & ~stalled, RUNNING),
            (converged, CONVERGED),
            otherwise=PRECISION_LIMIT,
        )

        shift = proof.shift
        if self.stragglers is not None:
            running = (status == RUNNING) & (state.status == RUNNING)
            late = state.iterations >= self.max_iter // PAUSE_SHARE
            late = late if self.scales is None else late | self.scales.corrects
            pause = running & (running.sum() <= self.stragglers) & ~(running & late).any()
            status = jnp.where(pause, PAUSED, status)
            # Such a lane starts again from its values, which a rough shift would only spoil.
            shift = jnp.where(
                (pause | (state.status == PAUSED)) & ~operator.leaks.uniform, 0, shift
            )

        # Ties also show as differences of the residual's size, once that is small.
        unsolved = jnp.minimum(proof.size, figures.aim * leak * proof.scale)
        if self.scales is not None:  # the noise of the largest values says nothing of the others
            unsolved = jnp.where(noisy, 0, unsolved)
        notes = Notes(shift, proof.bound, proof.noise, unsolved, resolved, best, idle)

        def equations() -> tuple[Choice, Array]:
            return operator.linearise(backup, self._noise(backup, proof.noise)), backup.residual

        return Verdict(status, equations, proof, goal), notes

    def _noise(self, backup: Backup, overall: Array) -> Array:
        """What rounding does to advantages. Without `tol`, it follows each state's own numbers."""
        if self.scales is None:
            return overall
        value, residual = backup.value, jnp.abs(backup.residual)
        sizes = jnp.abs(value.rest) + residual
        sizes += self.operator.leaks.most * jnp.abs(value.offset + value.rest)
        return TYPICAL_ROUNDINGS * precision(sizes.dtype).roundoff * sizes

    def _default_slack(self, state: State[Notes], proof: Certificate) -> tuple[Array, Array]:
        """The slack to aim for, and the least own scale of a state."""
        figures, value, own = precision(proof.scale.dtype), state.backup.value, proof.scale
        share: Array | float = figures.aim
        if self.scales is not None:
            estimate = (value.offset + proof.shift) + (value.rest + state.backup.residual)
            exact = self.scales.settled | self.operator.last_states()
            own = materialised(jnp.where(exact, jnp.inf, self.scales.own(estimate))).min(0)
            share = jnp.where(self.scales.corrects, CORRECTION_SHARE * figures.promise, share)
        return jnp.maximum(share * own, figures.finest * proof.scale), own

    def run(self, stages: Stages, value: Centred, iterations: Array, status: Array) -> State[Notes]:
        """Drive the methods in turn from `value`. Each resumes the lanes that the last one left."""
        zero = self.operator.zeros()
        notes = Notes(zero, zero + jnp.inf, zero, zero, zero, zero + jnp.inf, zero)
        state = State.start(self.operator, value, notes, iterations, status)
        for method, most in stages:
            limit = self.max_iter if most is None else jnp.minimum(iterations + most, self.max_iter)
            state = driver.run(self.operator, self, method, state, limit)
            state = state if most is None else state.resumed(self.max_iter)
        return state

    def _own_ties(
        self, scales: Scales, state: State[Notes], value: Array, rewards: Array | float
    ) -> Array:
        """How far each action may be behind and yet tie, by the rounding of its state's own Q."""
        backup, notes, figures = state.backup, state.notes, precision(value.dtype)
        roundoff = TYPICAL_ROUNDINGS * figures.roundoff
        # A reward may cancel V. One that is forbidden, or overflows in this pass, must not tie.
        paid = roundoff * jnp.minimum(jnp.abs(rewards) * scales.factor, jnp.finfo(value.dtype).max)

        def by_state(_: Array) -> Array:
            best = largest(jnp.where(backup.advantage >= backup.residual[:, None], paid, 0), 1)
            # A correction cannot undo the rounding of the rewards that it got.
            noise = self._noise(backup, notes.noise) + roundoff * jnp.abs(scales.anchor) / 2
            aim = figures.aim * self.operator.leaks.least * scales.own(value)
            return noise + best + 2 * jnp.minimum(notes.unsolved, aim)

        zeros = jnp.zeros_like(value)
        if len(scales.factor) > 1:  # a block of soft lanes has no ties
            shared = when(self.operator.temperature == 0, by_state, zeros)
        else:
            shared = by_state(zeros)
        return 2 * (shared[:, None] + paid)

    def result(self, state: State[Notes], rewards: Array | float = 0.0) -> Result:
        """The certified value and its advantages. A pass needs the original model's rewards."""
        (value, _, residual), notes = state.backup, state.notes
        advantage = state.backup.advantage - residual[:, None]
        certified = (value.offset + notes.shift) + (value.rest + residual)
        if self.scales is None:
            tie = 2 * (notes.noise + 2 * notes.unsolved)  # two advantages, each off in two terms
        else:
            tie = self._own_ties(self.scales, state, certified, rewards)
        bound = jnp.where(jnp.isfinite(notes.bound), notes.bound, jnp.inf)
        finished = self.operator.finish(certified, advantage, tie)
        return Result(*finished, bound, state.iterations, state.status)


def solve(
    operator: BellmanOperator, settings: Settings, start: Result, stages: Stages, contracts: bool
) -> Result:
    """Solve the lanes of `start` that are `RUNNING`."""
    leak, zero = operator.leaks.least, operator.zeros()

    def solve_pass(
        own: BellmanOperator, scales: Scales | None, old: Result
    ) -> tuple[Result, Array]:
        max_iter = settings.max_iter
        max_iter = old.iterations + default_max_iter(leak) if max_iter is None else max_iter
        value = Centred(zero, operator.zeros(1), zero)
        if settings.warm_start is not None:  # for the first pass, within what the rewards allow
            reach = operator.largest_greedy_step() / leak
            reach = reach if scales is None else jnp.where(scales.corrects, 0, reach)
            value = own.centred(zero, jnp.clip(settings.warm_start, -reach, reach))
        criterion = Discounted(
            own, settings.tol, max_iter, settings.tightening, scales, contracts, settings.stragglers
        )
        state = criterion.run(stages, value, old.iterations, old.status)
        result = criterion.result(state, operator.rewards)
        # Where nothing follows, one backup from a value of about the right size is exact.
        exact = last & (jnp.abs(state.backup.residual) <= jnp.abs(result.value))
        return result, jnp.where(exact, 0, state.notes.resolved)

    last = operator.last_states()
    if settings.tol is not None:
        return solve_pass(operator, None, start)[0]
    # An error is the residual summed over an episode, and an own scale is |reward| summed so.
    steps = operator.least_steps()
    floor = jnp.where(last, 0, jnp.where(last, jnp.inf, steps).min(0) / leak)
    return refine(operator, solve_pass, start, jnp.maximum(steps, floor), settings.max_iter)
