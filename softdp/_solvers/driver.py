"""The one loop backs up, has a criterion judge the backup, and has a method propose the next V."""

import math
from collections.abc import Callable
from typing import NamedTuple, Protocol

import jax.numpy as jnp
from jax import Array, lax

from softdp._core.loops import loop, select, when
from softdp._core.status import MAX_ITER, RUNNING
from softdp._solvers.bellman import BellmanOperator
from softdp._solvers.certificate import Certificate
from softdp._solvers.values import Backup, Centred
from softdp._transitions.base import Choice


class State[Notes](NamedTuple):
    """Where each lane of a block stands. Any method can carry on from it."""

    backup: Backup  # the last one, of the current value
    notes: Notes  # the criterion's own
    iterations: Array
    status: Array

    @staticmethod
    def start(
        operator: BellmanOperator, value: Centred, notes: Notes, iterations: Array, status: Array
    ) -> "State[Notes]":
        """The state before a backup of `value`. The lanes whose status is `RUNNING` will run."""
        unread = jnp.empty((math.prod(operator.rewards.shape[:2]), len(status)), value.rest.dtype)
        return State(Backup(value, unread, value.rest), notes, iterations, status)

    def resumed(self, max_iter: Array) -> "State[Notes]":
        """The same state, running again where it stopped at a lower limit than this."""
        again = (self.status == MAX_ITER) & (self.iterations < max_iter)
        return self._replace(status=jnp.where(again, RUNNING, self.status))


class Verdict(NamedTuple):
    """What a criterion makes of a backup."""

    status: Array  # `RUNNING` if more is to be done
    equations: Callable[[], tuple[Choice, Array]]  # G and b of the Newton step (I − G)x = b
    certificate: Certificate | None = None  # if the criterion has one for every backup
    goal: Array | None = None  # the slack of that certificate, or else the residual, that would do


class Step[Memory](NamedTuple):
    """What a method proposes."""

    change: Array  # [S, L]
    level: Array  # a constant to add to it, in the lanes whose leak is uniform
    exactness: Array  # how much of an exact solve of the equations this amounts to
    backups: Array | int | None  # to make before the next is judged; an `int` needs no round trip
    memory: Memory


class Criterion[Notes](Protocol):
    def judge(self, state: State[Notes], exactness: Array) -> tuple[Verdict, Notes]:
        """Judge `state.backup`, which follows a step of this exactness."""


class Method[Memory](Protocol):
    def init(self, operator: BellmanOperator) -> Memory:
        """What the method remembers before its first step."""

    def step(
        self, operator: BellmanOperator, state: State, verdict: Verdict, memory: Memory
    ) -> Step[Memory]:
        """Propose a move for the lanes that are running."""


def run[Notes, Memory](
    operator: BellmanOperator,
    criterion: Criterion[Notes],
    method: Method[Memory],
    state: State[Notes],
    max_iter: Array,
) -> State[Notes]:
    """Iterate until every lane has stopped, or has made `max_iter` backups in all."""

    def iterate(carry: tuple[State[Notes], Array, Memory]) -> tuple[State[Notes], Array, Memory]:
        state, exactness, memory = carry
        running, backup = state.status == RUNNING, operator.backup(state.backup.value)
        state = state._replace(backup=backup, iterations=state.iterations + running)
        verdict, notes = criterion.judge(state, exactness)
        capped = (verdict.status == RUNNING) & (state.iterations >= max_iter)
        status = jnp.where(running, jnp.where(capped, MAX_ITER, verdict.status), state.status)
        state, running = state._replace(notes=notes, status=status), status == RUNNING

        def advance(old: tuple[Centred, Array, Array, Memory]) -> tuple:
            value, iterations, _, memory = old
            step = method.step(operator, state, verdict, memory)
            offset = value.offset + jnp.where(operator.leaks.uniform, step.level, 0.0)
            moved = Centred(offset, value.rest + step.change, value.radius)
            if step.backups is not None:
                counts = jnp.where(running, jnp.minimum(step.backups, max_iter - iterations - 1), 0)
                most = step.backups if isinstance(step.backups, int) else counts.max()
                moved, iterations = _backed_up(operator, moved, counts, most), iterations + counts
            moved = operator.centred(moved.offset, moved.rest, exact=~operator.leaks.uniform)
            return select(running, moved, value), iterations, step.exactness, step.memory

        old = backup.value, state.iterations, exactness, memory
        value, iterations, exactness, memory = when(running, advance, old)
        state = state._replace(backup=backup._replace(value=value), iterations=iterations)
        return state, exactness, memory

    first = state, operator.zeros() + 1, method.init(operator)
    return loop(lambda carry: carry[0].status == RUNNING, iterate, first)[0]


def _backed_up(
    operator: BellmanOperator, value: Centred, counts: Array, most: Array | int
) -> Centred:
    """The value after each lane's count of backups, none of which is judged."""

    def repeat(maximum: Callable[[Array], Array]) -> Array:
        def backup(i: Array, rest: Array) -> Array:
            residual = maximum(operator.advantage(value._replace(rest=rest)))
            return rest + jnp.where(i < counts, residual, 0)

        return lax.fori_loop(0, most, backup, value.rest)

    return value._replace(rest=operator.with_maximum(repeat))
