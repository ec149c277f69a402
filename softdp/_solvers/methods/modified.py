"""Modified policy iteration evaluates each policy by a fixed number of sweeps.

It has none of the adaptive method's bookkeeping, which takes long to compile, and costs several
times more than the backups of a small model.
"""

import dataclasses

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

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
    """If the program holds an elimination, lanes that the sweeps do not help fall back on it.

    While the residual stands still, news may be crossing a maze, and only backups carry that. It
    has arrived after as many backups as there are states. The memory is the residual's last size.
    """

    solvers: Solvers
    sweeps: int = 10  # enough for a chain that mixes fast
    enough: float = 0.05  # sweeps that leave less than this share of the residual have helped
    most_steps: int = 16  # without a fallback, a lane that needs more goes on to another method
    standstill: float = 0.5  # a step that leaves more than this share of the residual is stuck
    run: int = 7  # backups between two judgements, while it is

    def most_backups(self, operator: BellmanOperator) -> int:
        """Those that this method gets, before another one takes over."""
        return self.most_steps + (len(operator.rewards) if operator.stride == 1 else 0)

    def init(self, operator: BellmanOperator) -> Array:
        return operator.zeros() + jnp.inf

    def step(self, operator: BellmanOperator, state: State, verdict: Verdict, last: Array) -> Step:
        proof, running = verdict.certificate, state.status == RUNNING
        assert proof is not None
        exactness = operator.zeros() + self.solvers.eliminates
        if operator.stride > 1:  # a branch would cost more than it saves
            change = self._evaluated(operator, state, verdict, running)
            return Step(change, proof.shift, exactness, None, last)
        stuck = (proof.size > self.standstill * last) & (state.iterations < len(operator.rewards))
        stuck &= operator.alpha == 0
        change = when(
            running & ~stuck,
            lambda plain: jnp.where(
                stuck, plain, self._evaluated(operator, state, verdict, running & ~stuck)
            ),
            state.backup.residual,
        )
        return Step(change, proof.shift, exactness * ~stuck, stuck * np.int32(self.run), proof.size)

    def _evaluated(
        self, operator: BellmanOperator, state: State, verdict: Verdict, wanted: Array
    ) -> Array:
        proof = verdict.certificate
        assert proof is not None
        system, rhs = newton_system(operator, state, verdict, self.solvers)
        rhs -= jnp.where(system.deflated, proof.shift * operator.leaks.least, 0)
        change = system.chain.using(
            lambda apply: lax.fori_loop(0, self.sweeps, lambda _, x: rhs + apply(x), rhs)
        )
        if not self.solvers.eliminates:
            return change
        left = max_norm(system.project(rhs - system.apply(change)))
        slow = wanted & (left > self.enough * proof.size)
        return when(slow, lambda x: jnp.where(slow, eliminate(system, rhs)[0], x), change)
