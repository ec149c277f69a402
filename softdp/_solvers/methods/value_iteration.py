"""Value iteration moves to TV, and needs no linear solver."""

import dataclasses

import jax.numpy as jnp
from jax import Array

from softdp._solvers.bellman import BellmanOperator
from softdp._solvers.driver import State, Step, Verdict


@dataclasses.dataclass(frozen=True)
class ValueIteration:
    """Judging costs as much as a backup, so it is done ever less often."""

    overshoot: int = 8  # at most one backup in this many is made after the lane has converged
    longest_run: int = 256  # of backups without a judgement; more would gain nothing

    def init(self, operator: BellmanOperator) -> None:
        return None

    def step(self, operator: BellmanOperator, state: State, verdict: Verdict, memory: None) -> Step:
        assert verdict.certificate is not None
        backups: Array | int = operator.stride
        if operator.stride == 1:
            backups = jnp.minimum(state.iterations // self.overshoot, self.longest_run)
        exactness = (backups + 1) * operator.leaks.least  # it takes 1/leak backups to gain e
        return Step(state.backup.residual, verdict.certificate.shift, exactness, backups, None)
