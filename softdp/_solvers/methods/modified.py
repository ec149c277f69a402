"""Modified policy iteration evaluates each policy by a fixed number of sweeps.

It has none of the adaptive method's bookkeeping, which takes long to compile, and costs several
times more than the backups of a small model.
"""

import dataclasses

import jax.numpy as jnp
from jax import lax

from softdp._backend.kernels import max_norm
from softdp._core.loops import when
from softdp._core.status import RUNNING
from softdp._linear.elimination import eliminate
from softdp._linear.system import Solvers
from softdp._solvers.bellman import BellmanOperator
from softdp._solvers.driver import State, Step, Verdict
from softdp._solvers.methods.policy_iteration import newton_system


@dataclasses.dataclass(frozen=True)
class ModifiedPolicyIteration:
    """If the program holds an elimination, lanes that the sweeps do not help fall back on it."""

    solvers: Solvers
    sweeps: int = 10  # enough for a chain that mixes fast
    enough: float = 0.05  # sweeps that leave less than this share of the residual have helped
    most_steps: int = 16  # without a fallback, a lane that needs more goes on to another method

    def init(self, operator: BellmanOperator) -> None:
        return None

    def step(self, operator: BellmanOperator, state: State, verdict: Verdict, memory: None) -> Step:
        proof = verdict.certificate
        assert proof is not None
        system, rhs = newton_system(operator, verdict, self.solvers)
        rhs -= jnp.where(system.deflated, proof.shift * operator.leaks.least, 0)
        change = system.chain.using(
            lambda apply: lax.fori_loop(0, self.sweeps, lambda _, x: rhs + apply(x), rhs)
        )
        if not self.solvers.eliminates:
            return Step(change, proof.shift, operator.zeros(), None, None)

        left = max_norm(system.project(rhs - system.apply(change)))
        slow = (state.status == RUNNING) & (left > self.enough * proof.size)
        change = when(slow, lambda x: jnp.where(slow, eliminate(system, rhs)[0], x), change)
        return Step(change, proof.shift, operator.zeros() + 1, None, None)
