"""The values and the occupancy of a given policy."""

import enum
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from softdp import _soft
from softdp._arrays import Array, concrete, lenient, pad_rank, record, total
from softdp._batch import batch_of
from softdp._formats.mixture import Mixture
from softdp._mdp import MDP, parts_of
from softdp._parts import Parts
from softdp._policies import checked_policy
from softdp._solution import Certified, ConvergenceError, Status, report, spoil
from softdp._solve import aligned, lane_options, plan_for
from softdp._solvers import engine
from softdp._solvers.derivative import fixed_point, invert
from softdp._solvers.task import Plan, Result, Task, expected
from softdp._steps import action_values, blank_terminal


@record
class Evaluation(Certified):
    """The result of `evaluate`. With a horizon, a time axis precedes the state axis.

    Attributes:
        value: `[..., S]`, the soft value V^π = returns + α · entropy.
        q: `[..., S, A]`, Q^π.
        returns: `[..., S]`, the expected discounted reward.
        entropy: `[..., S]`, the expected discounted sum of −Σ π log(π/w).
        error_bound, iterations, status: as in `Solution`, for `value`. `returns` and `entropy`
            are solved to the default accuracy, and are NaN where that fails.
    """

    value: Array
    q: Array
    returns: Array
    entropy: Array


class Order(enum.IntEnum):
    """How one policy stands to another in the state-by-state order."""

    EQUAL = 0
    BETTER = 1
    WORSE = 2
    INCOMPARABLE = 3


@lenient
def evaluate(
    mdp: MDP,
    policy: Any,
    alpha: Any = 0.0,
    *,
    tol: Any = None,
    max_iter: Any = None,
    strict: bool = True,
) -> Evaluation:
    """Solve V = Σ π (Q − α log(π/w)) for a given policy, with a proof of the error.

    Args:
        policy: `[..., S, A]` probabilities, or `[..., S]` integer actions. With a horizon, the
            axis before the states, if there is one, is time.
        alpha, tol, max_iter, strict: as in `solve`.
    """
    parts = parts_of(mdp)
    policy, options = _policy_options(mdp, policy, alpha, tol=tol, max_iter=max_iter)
    result = _evaluate(plan_for(parts, "auto"), parts, policy, options)
    return report(result, ("value", "q", "returns", "entropy"), strict)


@lenient
def occupancy(mdp: MDP, policy: Any) -> Array:
    """Σₜ γᵗ Pr(sₜ = s, aₜ = a) from `mdp.initial`, as `[..., S, A]`; it is not normalised.

    With a horizon the terms are given apart, as `[..., T, S, A]`.

    Raises:
        ConvergenceError: if the sum is not finite. If that is traced, the lane is NaN instead.
    """
    policy, options = _policy_options(mdp, policy, 0.0)
    visits, failed = _occupancy(parts_of(mdp), mdp.initial, policy, options)
    if (known := concrete(failed)) is not None and known.any():
        raise ConvergenceError(
            "the occupancy could not be computed: the model is invalid, or the episode may never "
            "end under this policy at discount 1"
        )
    return visits


@lenient
def compare(mdp: MDP, first: Any, second: Any, alpha: Any = 0.0) -> Array:
    """How `first` stands to `second`, as an `Order` per lane.

    Differences within the two error bounds count as ties. A lane that could not be evaluated
    under `jit` is `INCOMPARABLE`.
    """
    a, b = (evaluate(mdp, policy, alpha) for policy in (first, second))
    difference = a.value - b.value
    axes = tuple(range(-(a.value.ndim - a.status.ndim), 0))
    margin = a.error_bound + b.error_bound
    # At γ = 1 there may be no finite bound; the values are then good to a few hundred roundings.
    scale = jnp.maximum(jnp.abs(a.value), jnp.abs(b.value)).max(axes)
    margin = jnp.where(jnp.isfinite(margin), margin, 256 * jnp.finfo(mdp.dtype).eps * scale)
    better, worse = ~(difference.max(axes) <= margin), ~(difference.min(axes) >= -margin)
    return better * np.int32(Order.BETTER) + worse * np.int32(Order.WORSE)


def _policy_options(mdp: MDP, policy: Any, alpha: Any, **limits: Any) -> tuple[Array, dict]:
    policy, valid = checked_policy(mdp, policy)
    core = 2 if mdp.horizon is None else 3
    options = lane_options(mdp, alpha, **limits, policy=policy.shape[:-core])
    options["valid"] = options["valid"] & valid
    return pad_rank(policy, options["alpha"].ndim + core), options


def _under(plan: Plan, parts: Parts, task: Task, policy: Array) -> Result:
    """The values of a policy: those of the model in which it is the only action."""
    if parts.horizon is not None:
        return engine.solve_horizon(parts.kernel, task, parts.horizon, policy)
    axis, actions = policy.ndim - 1, policy.shape[-1]
    alpha = task.alpha[..., None, None]
    rewards = _soft.policy_value(policy, task.rewards, alpha, task.log_weights, axis)
    spread = jnp.log(actions) + (0 if task.log_weights is None else jnp.abs(task.log_weights))
    size = _soft.expectation(policy, jnp.abs(task.rewards) + alpha * (1 + spread), axis).max(-1)
    weights, exits = policy, None
    if task.exit_prob is not None:
        exits = total(policy * task.exit_prob, axis)[..., None]
        weights = policy * (1 - task.exit_prob)
        mass = total(weights, axis)[..., None]
        weights = weights / jnp.where(mass > 0, mass, 1)
    mixing = 2 * actions + 6  # roundings in rescaling a policy and summing over it
    task = task._replace(
        rewards=rewards[..., None],
        exit_prob=exits,
        log_weights=None,
        alpha=jnp.zeros_like(task.alpha),
        roundings=task.roundings + 2 * mixing,
        reward_error=lax.stop_gradient(mixing * jnp.finfo(policy.dtype).eps / 2 * size),
    )
    return fixed_point(plan, Mixture(parts.kernel, weights), task)


@functools.partial(jax.jit, static_argnums=0)
def _evaluate(plan: Plan, parts: Parts, policy: Array, options: dict) -> Evaluation:
    parts, task = aligned(parts, options)
    whole = _under(plan, parts, task, policy)
    if parts.horizon is None:
        q = blank_terminal(action_values(parts.kernel, task, whole.value), task.terminal)
    else:
        q = whole.value[..., None] + whole.gap

    # The two parts do not depend on α. They run as two lanes on a new first axis.
    one = jnp.ones((1,) * task.alpha.ndim, policy.dtype)
    fixed = task._replace(alpha=0 * one, tol=None, max_iter=None, valid=parts.valid)
    unpaid = fixed._replace(
        alpha=one,
        rewards=jnp.where(task.rewards > -jnp.inf, 0, task.rewards),
        init=None if task.init is None else jnp.zeros_like(task.init),
    )
    both = jax.tree.map(lambda a, b: a[None] if a is b else jnp.stack([a, b]), fixed, unpaid)
    wider = jax.tree.map(lambda x: x[None], (parts, policy))
    split = _under(plan, wider[0], both, wider[1])
    values = spoil(split.value, split.status != np.int32(Status.CONVERGED))
    returns, entropy = (jnp.broadcast_to(x, whole.value.shape) for x in values)
    return Evaluation(*whole[2:], whole.value, q, returns, entropy)


@jax.jit
def _occupancy(parts: Parts, initial: Array, policy: Array, options: dict) -> tuple[Array, Array]:
    parts, task = aligned(parts, options)
    rank = task.alpha.ndim
    batch = batch_of((parts, task, policy), rank)
    start = jnp.broadcast_to(initial, (*batch, initial.shape[-1]))
    if parts.horizon is None:
        states = invert(parts.kernel, task, policy, start, transposed=True, callbacks=True)
        failed = jnp.isnan(states).any(-1)
        visits = jnp.where(failed[..., None], 0, states)[..., None] * policy
        visits = blank_terminal(visits, task.terminal)
    else:
        push = jax.vjp(lambda v: (1 - task.leak()) * expected(parts.kernel, v), start)[1]

        def step(states: Array, time: Array) -> tuple[Array, Array]:
            now = policy[..., jnp.minimum(time, policy.shape[-3] - 1), :, :]
            visits = blank_terminal(states[..., None] * now, task.terminal)
            return push(visits)[0], visits

        visits = jnp.moveaxis(lax.scan(step, start, jnp.arange(parts.horizon))[1], 0, rank)
        failed = jnp.zeros(batch, bool)
    failed |= ~task.valid
    return spoil(visits, failed), failed
