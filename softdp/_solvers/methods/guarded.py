"""Newton's method can cycle on a risk-averse backup, which is neither convex nor concave."""

import dataclasses
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from softdp._core.loops import select
from softdp._solvers.bellman import BellmanOperator
from softdp._solvers.driver import Method, State, Step, Verdict


class Best(NamedTuple):
    """The values with the smallest residual so far."""

    offset: Array
    rest: Array
    size: Array


class Memory(NamedTuple):
    own: Any  # the guarded method's
    best: Best
    misses: Array  # steps since the best
    backups: Array  # that the next retreat makes


@dataclasses.dataclass(frozen=True)
class Guarded:
    """After some steps that gain nothing, go back to the best values, and back them up.

    That always gains, and each retreat makes twice as many backups as the last.
    """

    method: Method
    patience: int = 3  # steps; Newton's method often gets worse twice before it gets better
    first_backups: int = 16
    most_backups: int = 2**20  # so that doubling cannot overflow

    def init(self, operator: BellmanOperator) -> Memory:
        zero = jnp.asarray(operator.zeros())
        none = jnp.zeros(zero.shape, np.int32)
        best = Best(zero, operator.zeros(1), zero + jnp.inf)
        return Memory(self.method.init(operator), best, none, none + self.first_backups)

    def step(self, operator: BellmanOperator, state: State, verdict: Verdict, last: Memory) -> Step:
        value, proof = state.backup.value, verdict.certificate
        assert proof is not None and operator.expectation.parameter is not None
        step = self.method.step(operator, state, verdict, last.own)
        # After a retreat, `misses` is −1, and its outcome counts as the best whatever its size.
        better = (proof.size < last.best.size) | (last.misses < 0)
        best = select(better, Best(value.offset, value.rest, proof.size), last.best)
        misses = jnp.where(better, 0, last.misses + 1)
        retreat = (
            (misses >= self.patience)
            & (operator.expectation.parameter > 0)
            & (proof.size > proof.floor)
        )
        level = best.offset - value.offset
        back = (best.rest - value.rest) + jnp.where(operator.leaks.uniform, 0, level)
        own = step.change, step.level, step.exactness
        backups = jnp.where(retreat, last.backups, 0 if step.backups is None else step.backups)
        longer = jnp.where(retreat, jnp.minimum(2 * last.backups, self.most_backups), last.backups)
        memory = Memory(step.memory, best, jnp.where(retreat, -1, misses), longer)
        # Where a count that is not fixed costs a round trip for each backup, it is fixed.
        count = backups if operator.stride == 1 else operator.stride
        return Step(*select(retreat, (back, level, 0 * level), own), count, memory)
