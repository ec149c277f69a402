"""Policy iteration is Newton's method on V = TV: it solves for the value of the current policy."""

import dataclasses

from jax import Array

from softdp._core.precision import precision
from softdp._core.status import RUNNING
from softdp._linear.attempt import Effort
from softdp._linear.solve import solve
from softdp._linear.system import Solvers, System
from softdp._solvers.bellman import BellmanOperator
from softdp._solvers.driver import State, Step, Verdict


def newton_system(
    operator: BellmanOperator, state: State, verdict: Verdict, solvers: Solvers
) -> tuple[System, Array]:
    """The system of a Newton step, and its `[S, L]` right-hand side."""
    choice, rhs = verdict.equations()
    kernel, choice = operator.expectation.chain(operator.kernel, state.backup.value.rest, choice)
    return System(kernel, choice, operator.leaks.uniform, solvers, transposed=False), rhs


@dataclasses.dataclass(frozen=True)
class PolicyIteration:
    """Each step is exact."""

    solvers: Solvers

    def init(self, operator: BellmanOperator) -> Effort:
        return Effort.none(operator.kernel, operator.rewards.shape[:2], operator.zeros())

    def step(
        self, operator: BellmanOperator, state: State, verdict: Verdict, memory: Effort
    ) -> Step:
        system, rhs = newton_system(operator, state, verdict, self.solvers)
        aim, running = precision(rhs.dtype).aim, state.status == RUNNING
        enough = verdict.goal if verdict.certificate is None else None
        change, level, solved, memory = solve(
            system, rhs, operator.leaks.least, aim, running, memory, enough
        )
        return Step(change, level, solved.astype(rhs.dtype), None, memory)
