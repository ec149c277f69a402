"""The start value of a solved lane is split into its policy's return and α times its entropy.

One of the two is summed along the policy's chain, by (I − γP_π)x = b, and the other is the rest of
the value. Continuation predicts x from neighbouring lanes, as it predicted V. One application of
the chain bounds the error of a prediction, and the linear solver corrects those that fall short.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from softdp._backend.kernels import (
    in_full_precision,
    materialised,
    max_norm,
    total,
)
from softdp._core.checks import row_tolerance
from softdp._core.loops import when
from softdp._core.precision import precision
from softdp._core.status import CONVERGED, INVALID, MAX_ITER, PAUSED, first_that_holds
from softdp._linear.elimination import by_inverse
from softdp._linear.refinement import Accuracy, Equations, solve_by_state
from softdp._linear.solve import NOISE
from softdp._solvers import engine
from softdp._solvers.bellman import BellmanOperator
from softdp._solvers.continuation.directions import directions_of
from softdp._solvers.graph import Graph
from softdp._solvers.leaks import Leaks
from softdp._solvers.task import Plan, Result, Settings
from softdp._transitions.base import Kernel

# The error of a sum, as a share of one plus its size. Between these two, it follows the error that
# the value may have. That error also blurs the policy, so no prediction could meet a tighter goal.
FINEST, COARSEST = {"float32": 1e-4, "float64": 1e-6}, 1e-3
DOMINANT_BONUS = 64  # typical rewards; a larger bonus would cancel too many digits of the return
# A correction aims for this share of the allowed error. Predictions magnify what a node has left.
LEAF_SHARE, NODE_SHARE = 1 / 2, 1 / 32
QUIET_ROUNDINGS = 16  # a step that collects less than this many collects nothing


class Lanes(NamedTuple):
    """What is known of each solved lane. The shapes leave out the batch or lane axes."""

    policy: Array  # [S, A], or [T, S, A] with a horizon
    entropy: Array  # [S], or [T, S]
    initial: Array  # [S]
    start_value: Array  # NaN in a lane that failed
    mean_entropy: Array


class Request(NamedTuple):
    """What to sum in each lane. Continuation takes it for `Settings`, and sets the last five."""

    lanes: Lanes
    sums_rewards: Array  # in place of the entropy
    unit: Array  # a typical reward, in which rewards are summed
    slack: Array  # the error of the sum that would match the value's
    warm_start: Array | None = None
    max_iter: Array | None = None
    spent: Array | None = None
    tightening: Array | None = None
    stragglers: Array | None = None


class Step(NamedTuple):
    """One step of a block's policies."""

    weights: Array  # [S, A, L]: γ(1 − exit_prob)π
    leak: Array  # [S, L]
    collected: Array  # [S, L]

    def ended(self, states: Array) -> "Step":
        """The same, except that these `[S, L]` states collect nothing and end the episode."""
        weights = jnp.where(states[:, None], 0, self.weights)
        return Step(weights, jnp.where(states, 1, self.leak), jnp.where(states, 0, self.collected))


def split_start_value(
    plan: Plan,
    operator: BellmanOperator,
    settings: Settings,
    lanes: Lanes,
    horizon: int | None,
) -> tuple[Array, Array]:
    """The return and the discounted entropy from the start, over a batch. A failed lane is NaN."""
    alpha, value = operator.alpha, lanes.start_value
    smallest = operator._replace(later=None).by_lane(BellmanOperator.smallest_reward)
    unit = jnp.maximum(jnp.abs(operator.rewards.max(-1)).mean(-1), smallest)
    dominant = alpha * jnp.abs(lanes.mean_entropy) > DOMINANT_BONUS * unit
    sums_rewards = dominant & jnp.isfinite(value)
    error = precision(value.dtype).promise * jnp.abs(value)
    error = error if settings.tol is None else settings.tol
    slack = jnp.where(sums_rewards | (alpha == 0), 0, error / alpha)
    request = Request(lanes, sums_rewards, unit, slack)
    if horizon is None:
        sums = _without_horizon(plan, operator, settings, request)
    else:
        sums = engine.map_blocks(_over_horizon, operator, request, settings.warm_start)
    if "total" in plan.criteria:  # a state that is no start may hold an infinity
        sums = jnp.where(lanes.initial == 0, 0, sums)
    start = in_full_precision(lambda: jnp.einsum("...s,...s->...", sums, lanes.initial))
    start = jnp.where(jnp.isnan(value), jnp.nan, start)
    rest = value - jnp.where(alpha > 0, alpha * start, 0)
    return (
        jnp.where(sums_rewards, unit * start, rest),
        jnp.where(sums_rewards, (value - unit * start) / alpha, start),
    )


def _step(operator: BellmanOperator, request: Request, policy: Array, entropy: Array) -> Step:
    paid = total(policy * jnp.where(operator.allowed, operator.rewards, 0), 1)
    leak = operator.leak + operator.zeros(1)[:1]
    leak = leak if leak.ndim == 2 else total(policy * leak, 1)
    weights = policy * operator.continuation
    if (terminal := operator.terminal) is not None:  # its policy is uniform, and means nothing
        weights, leak = jnp.where(terminal[:, None], 0, weights), jnp.where(terminal, 1, leak)
        entropy = jnp.where(terminal, 0, entropy)
        paid = jnp.where(terminal, operator.terminal_value, paid)
    collected = jnp.where(request.sums_rewards, paid / request.unit, entropy)
    return Step(weights, leak + operator.zeros(1), collected)


def _over_horizon(operator: BellmanOperator, request: Request, final: Array | None) -> Array:
    """The `[S, L]` sums from the first step. The final value counts as a reward."""

    def earlier(after: Array, now: tuple) -> tuple[Array, None]:
        own = operator.at(now[2])
        step, offset = _step(own, request, *now[:2]), materialised(after).mean(0)
        return after + _residual(own.kernel, step, offset, after - offset), None

    last = operator.zeros(1)
    if final is not None:  # a policy whose value is finite never meets one of −inf
        last += jnp.where(request.sums_rewards & (final > -jnp.inf), final / request.unit, 0)
    steps = request.lanes.policy, request.lanes.entropy, operator.later_in_block()
    return lax.scan(earlier, last, steps, reverse=True)[0]


def _residual(kernel: Kernel, step: Step, offset: Array, rest: Array) -> Array:
    """b − (I − γP_π)x for x = offset + rest, in a form that the offset does not blur."""
    moved = kernel.chain_product(step.weights, rest) - rest
    return moved + (step.collected - step.leak * offset)


def _without_horizon(
    plan: Plan, operator: BellmanOperator, settings: Settings, request: Request
) -> Array:
    """The `[..., S]` sums, in the order of work that solved the lanes."""
    plan = engine.fitted(plan, operator, request)
    zero = jnp.zeros(
        (1,) * operator.alpha.ndim + operator.rewards.shape[-2:-1], operator.alpha.dtype
    )
    directions = directions_of(plan, operator, settings)
    return engine.continued(
        _solve_block, plan, operator, request._replace(warm_start=zero), directions
    ).value


def _solve_block(plan: Plan, operator: BellmanOperator, request: Request) -> Result:
    """Check each lane's start, and correct those that fail, unless they may wait for a full block.

    A plan of value iteration asks only for the check.
    """
    assert request.warm_start is not None
    lanes, answered = request.lanes, ~jnp.isnan(request.lanes.start_value)
    step, infinite = materialised(_step(operator, request, lanes.policy, lanes.entropy)), 0.0
    if "total" in plan.criteria:
        step, infinite = _without_traps(
            Graph(operator._replace(exit_prob=None), plan.solvers), step
        )
    x = jnp.where(jnp.isfinite(request.warm_start), request.warm_start, 0) + operator.zeros(1)
    start = materialised(lanes.initial * x).sum(0)
    rest, leak = materialised(x - start), operator.leaks.least
    residual = _residual(operator.kernel, step, start, rest)
    noise = NOISE * precision(x.dtype).roundoff * (max_norm(rest) + operator.largest_bonus)
    bound = (max_norm(residual) + noise) / leak  # infinite at γ = 1, unless every step may end
    size = 1 + jnp.fmax(jnp.abs(start) - bound, 0)
    allowed = jnp.clip(request.slack, FINEST[x.dtype.name] * size, COARSEST * size)
    short = answered & ~(bound <= allowed)

    def corrected(sums: Array) -> Array:
        # Where rounding hides the residual, the start is of no use, and the whole is solved for.
        usable = 2 * noise < allowed * leak
        is_node = False if request.tightening is None else request.tightening < 1
        accuracy = jnp.where(
            usable, jnp.where(is_node, NODE_SHARE, LEAF_SHARE) * allowed / bound, 0
        )
        rhs = jnp.where(short, jnp.where(usable, residual, step.collected), 0)
        change = _solved(
            plan, operator, step.ended(~answered[None])._replace(collected=rhs), accuracy
        )
        return jnp.where(short, jnp.where(usable, x, 0) + change, sums)

    sums, waits = x + residual, short
    if plan.method != "value_iteration":
        waits &= short.sum() <= (0 if request.stragglers is None else request.stragglers)
        sums = when(short & ~waits, corrected, sums)
    status = first_that_holds(
        (~answered, INVALID),
        (waits, PAUSED),
        (short & ~jnp.isfinite(max_norm(sums)), MAX_ITER),
        otherwise=CONVERGED,
    )
    result = Result.unsolved(operator, status)._replace(value=sums + infinite)
    return result.with_resting() if "total" in plan.criteria else result


def _solved(plan: Plan, operator: BellmanOperator, step: Step, accuracy: Array) -> Array:
    """The `[S, L]` sums of what a step collects, to this relative error, or the default one."""
    weights, leak, rhs = step
    if plan.solvers.eliminates:
        return by_inverse(operator.kernel, weights, leak, rhs, False)
    accuracy = jnp.fmax(accuracy, precision(rhs.dtype).aim)
    uniform = Leaks.between(leak.min(0), leak.max(0)).uniform
    equations = Equations(weights, leak, uniform, rhs, Accuracy(accuracy, jnp.ones_like(accuracy)))
    return solve_by_state(operator.kernel, equations, plan.solvers, False)


def _without_traps(graph: Graph, step: Step) -> tuple[Step, Any]:
    """At γ = 1 a policy may never end. This ends it there, and gives what it would have collected.

    That is nothing if it comes to rest, and else an infinity, or NaN if both signs are possible.
    """
    quiet = QUIET_ROUNDINGS * precision(step.leak.dtype).roundoff
    if graph.operator.log_weights is not None:  # a prior may miss a sum of 1 by this much
        quiet += row_tolerance(step.weights.shape[1])
    taken = (step.weights > 0) & (graph.operator.one_minus_discount == 0)

    def reaching(targets: Array) -> Array:
        return graph.attractor(taken, targets)[0]

    gains, losses = step.collected > quiet, step.collected < -quiet
    resting = ~reaching(gains | losses | (graph.operator.one_minus_discount > 0))
    trapped = ~reaching(resting | (step.leak > 0))
    up, down = reaching(trapped & gains), reaching(trapped & losses)
    infinite = jnp.where(up, jnp.inf, 0) - jnp.where(down, jnp.inf, 0)
    return step.ended(resting | up | down), infinite.astype(step.leak.dtype)
