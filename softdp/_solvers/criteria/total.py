"""At γ = 1 the total reward is maximised over the policies that end or rest.

A small residual proves nothing here, because a free loop holds any value in place. So V is always
the value of such a policy, and an action is replaced only by a better one.
"""

import dataclasses
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from softdp._backend.kernels import materialised, max_norm, total
from softdp._core.loops import anywhere, select, when
from softdp._core.precision import precision
from softdp._core.status import CONVERGED, DIVERGED, PRECISION_LIMIT, RUNNING, first_that_holds
from softdp._regularisers.maximiser import expectation
from softdp._solvers.bellman import BellmanOperator
from softdp._solvers.driver import State, Verdict
from softdp._solvers.graph import Graph, best_action
from softdp._transitions.base import Choice

MARGIN = 8  # an action must beat the current one by this many times the error of V
CLEAR_GAIN = 64  # margins; a loop that gains this much is no artefact of rounding
RUNAWAY = 1e-3  # values whose margin hides this share of a step's reward have run away
CALM = 1e-2  # a flat residual counts only if the last step moved V by less than this share
MOST_DOUBTS = 3  # steps in a row that may be beyond the linear solver or the precision
SOLVED_SHARE = 1 / 16  # of the residual that is enough, which a linear solve aims for


class Notes(NamedTuple):
    """The current policy, and how the search is going."""

    policy: Array  # [S, A, L]; a resting state has a row of zeros
    value: Array  # [S, L], before the last step
    gaining: Array  # [S, L]: these states were found to lead into a loop that gains
    doubts: Array
    settled: Array  # the last backup found nothing to improve

    @staticmethod
    def start(policy: Array, value: Array) -> "Notes":
        zero = jnp.zeros_like(value[0])
        return Notes(policy, value, jnp.zeros(value.shape, bool), zero, zero > 0)


def residual_of(
    operator: BellmanOperator, policy: Array, advantage: Array, resting: Array
) -> Array:
    """T_πV − V, where `resting` is the `[S, L]` advantage of a state without an action."""
    alpha = operator.pair_temperature
    taken = lax.cond(
        anywhere(alpha > 0),
        lambda: operator.regulariser.policy_value(
            policy, advantage, alpha, operator.log_weights, 1
        ),
        lambda: expectation(policy, advantage, 1),
    )
    return jnp.where(total(policy, 1) > 0, taken, resting)


def greedy(operator: BellmanOperator, advantage: Array, rests: Array) -> Array:
    """The best policy, with one action in each state at α = 0."""
    alpha = operator.pair_temperature
    policy = best_action(advantage).astype(advantage.dtype)
    soft = lambda hard: jnp.where(  # noqa: E731
        alpha > 0, operator.regulariser.policy(advantage, alpha, operator.log_weights, 1), hard
    )
    return when(alpha > 0, soft, policy) * ~rests[:, None]


def safely(graph: Graph, new: Array, old: Array) -> tuple[Array, Array]:
    """The new policy in the states where it can still end or rest, and which those are."""
    resting = total(new, 1) == 0
    dropped = (old > 0) & (new == 0) | (total(old, 1) == 0)[:, None] & (new > 0)
    ends = when(dropped, lambda _: graph.attractor(new > 0, resting)[0], jnp.ones_like(resting))
    return jnp.where(ends[:, None], new, old), ends


@dataclasses.dataclass(frozen=True)
class Total:
    """Improve the policy where that is safe, and stop once nothing is left to improve."""

    operator: BellmanOperator
    graph: Graph
    rest: Array  # [S, L]: what resting is worth, or −inf
    improves: Array  # otherwise the policy is only evaluated
    enough: Array  # a residual below this ends the search; 0 asks for all the digits
    floor: Array  # values count as at least this large, or the search might chase the digits of 0

    def judge(self, state: State[Notes], exactness: Array) -> tuple[Verdict, Notes]:
        operator, old, running = self.operator, state.notes, state.status == RUNNING
        centred, _, best = state.backup
        value, advantage = centred.offset + centred.rest, materialised(state.backup.advantage)
        eps, resting = 2 * precision(value.dtype).roundoff, self.rest - value
        own = residual_of(operator, old.policy, advantage, resting)
        gain = jnp.where(self.improves, jnp.maximum(best, resting) - own, 0)
        error, scale = max_norm(own), centred.magnitude() + self.floor
        margin, alpha = MARGIN * (eps * scale + error), operator.temperature
        sufficient = error + gain.max(0) <= self.enough
        # A soft policy follows its values continuously, once they are those of a policy.
        follows = (alpha > margin) & (total(old.policy, 1) > 0) & (error <= eps**0.5 * scale)
        switch = running & self.improves & ~sufficient & ((gain > margin) | follows)
        gains = jnp.maximum(gain, alpha) > CLEAR_GAIN * margin
        gains = switch & (gains | (gain + margin > RUNAWAY * operator.largest_step()))

        def improved(state: tuple[Array, Array]) -> tuple[Array, Array]:
            new = jnp.where(switch[:, None], greedy(operator, advantage, resting > best), state[0])
            safe, ends = safely(self.graph, new, state[0])
            return jnp.where((~ends & gains).any(0), new, safe), ends

        # A switch that closes a loop proves that the loop gains, unless the gain is rounding.
        # A soft policy gives up its exits for nothing less.
        policy, ends = when(switch, improved, (old.policy, jnp.ones_like(switch)))
        gaining = ~ends & (~ends & gains).any(0)
        left = jnp.where(ends, gain, 0).max(0)
        flat = (2 * left <= MARGIN * margin) & (error <= 2 * operator.rounding(scale, error))
        calm = max_norm(value - old.value) <= CALM * scale
        doubts = jnp.where((exactness == 0) | (flat & ~calm), old.doubts + 1, 0)
        settled = flat & calm & (exactness > 0) & (left <= margin)
        runaway = (doubts > MOST_DOUBTS) & (margin > RUNAWAY * operator.largest_step())
        gaining |= runaway & (alpha > 0) & (value > scale / 2)
        status = first_that_holds(
            (gaining.any(0) | ~jnp.isfinite(scale), DIVERGED),
            (sufficient | (settled & old.settled), CONVERGED),  # the step between polishes V
            (doubts > MOST_DOUBTS, PRECISION_LIMIT),
            otherwise=RUNNING,
        )

        def equations() -> tuple[Choice, Array]:
            weights = policy * operator.continuation
            return Choice.of(weights), residual_of(operator, policy, advantage, resting)

        goal = SOLVED_SHARE * jnp.maximum(self.enough, eps * scale)
        notes = Notes(policy, value, gaining, doubts, settled)
        return Verdict(status, equations, None, goal), select(running, notes, old)
