"""The default method takes inexact Newton steps, with the effort that the last one justifies."""

import dataclasses
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from softdp._backend.profile import profile
from softdp._core.status import RUNNING
from softdp._linear.attempt import Effort, attempt, sweep_cost
from softdp._linear.solve import LOOSEST_GOAL
from softdp._linear.system import Solvers
from softdp._solvers.bellman import BellmanOperator
from softdp._solvers.criteria.discounted import PROGRESS
from softdp._solvers.driver import State, Step, Verdict
from softdp._solvers.methods.policy_iteration import newton_system


class Memory(NamedTuple):
    """What the last step showed. The sizes are those of residuals."""

    effort: Effort
    size: Array
    best: Array
    predicted: Array  # what the step would have left, had the policy stayed the same
    finished: Array  # its attempt reached the goal
    misses: Array  # steps in a row that brought no progress


@dataclasses.dataclass(frozen=True)
class Adaptive:
    """While the policy holds still, evaluating it better pays, and the budget grows.

    While it churns without progress, as when news crosses a maze, plain backups get a growing share
    of the time. The budget never falls below a share of all work so far, so the limit of this
    method is policy iteration.
    """

    solvers: Solvers
    growth: float = 4.0  # of a budget that ran out while the policy held still; otherwise it halves
    least_share: float = 1 / 32  # of the work so far, which the next step may always spend
    tightest_in_block: float = 1e-3  # of a step's goal, since a block waits for its slowest lane
    margin: float = 0.25  # a last step aims for this share of the slack that would do
    step_overhead: float = 3.0  # a step costs this many backups, apart from its linear solve
    free_misses: int = 2  # Newton's method often gets worse this many times before it gets better
    share_per_miss: float = 0.25  # of a step's cost, spent on plain backups after each further one
    most_share: tuple[float, float] = (1.5, 0.75)  # at α = 0, and above it, where news is slower

    def init(self, operator: BellmanOperator) -> Memory:
        zero = operator.zeros()
        effort = Effort.none(operator.kernel, operator.rewards.shape[:2], zero)
        return Memory(effort, zero, zero + jnp.inf, zero + jnp.inf, zero == 0, zero)

    def step(self, operator: BellmanOperator, state: State, verdict: Verdict, last: Memory) -> Step:
        proof, costs, lanes = verdict.certificate, profile().costs, len(operator.alpha)
        assert proof is not None and verdict.goal is not None
        system, rhs = newton_system(operator, state, verdict, self.solvers)
        pair = jnp.where(system.choice.deterministic, costs.hard_pair, costs.soft_pair)
        backup_cost = operator.kernel.cost(lanes) + operator.rewards[..., 0].size * pair
        backup_cost = backup_cost.astype(rhs.dtype)

        steady = proof.size <= 2 * last.predicted + proof.floor
        misses = jnp.where(steady | (proof.size < PROGRESS * last.best), 0, last.misses + 1)
        budget = last.effort.budget * jnp.where(
            last.finished, 1, jnp.where(steady, self.growth, 0.5)
        )
        budget = jnp.maximum(budget, self.least_share * last.effort.spent + backup_cost)

        # Newton's method squares the error, so solving any better than that is wasted.
        useful = jnp.minimum(proof.slack / proof.scale, (proof.size / last.size) ** 2)
        useful = jnp.maximum(useful, self.tightest_in_block) if lanes > 1 else useful
        useful = jnp.minimum(useful, sweep_cost(system, rhs) / backup_cost)
        goal = jnp.minimum(
            jnp.maximum(useful, self.margin * verdict.goal / proof.slack), LOOSEST_GOAL
        )
        change, ratio, finished, effort = attempt(
            system, rhs, goal, state.status == RUNNING, last.effort._replace(budget=budget)
        )

        effort = effort._replace(spent=effort.spent + self.step_overhead * backup_cost)
        most = jnp.where(operator.alpha > 0, self.most_share[1], self.most_share[0])
        share = jnp.clip((misses - self.free_misses) * self.share_per_miss, 0, most)
        backups = share * (effort.spent - last.effort.spent) / (backup_cost + costs.launch / lanes)
        level = proof.shift
        if rhs.dtype == np.float32:  # only float32 would notice that the shift is a rough level
            level = (rhs - system.apply(change)).mean(0) / operator.leaks.least
        best = jnp.minimum(last.best, proof.size)
        memory = Memory(effort, proof.size, best, ratio * proof.size, finished, misses)
        # Where asking how many are wanted costs more than a stride of them, they are all made.
        count = backups.astype(np.int32) if operator.stride == 1 else operator.stride
        return Step(change, level, finished.astype(rhs.dtype), count, memory)
