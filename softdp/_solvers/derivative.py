"""The one derivative rule differentiates V = TV implicitly.

A change in the model moves TV by some b at fixed V, and so moves V by (I − γP_π)⁻¹b. For the
long-run average, it moves gain + bias − P_π bias by b. The rule is itself differentiable and
transposable, which gives reverse mode and higher orders.
"""

import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_derivatives import zero_from_primal

from softdp._backend.batching import batch_of
from softdp._backend.kernels import total
from softdp._core.arrays import lenient
from softdp._core.derivatives import spoilt_tangent, tangent_of
from softdp._core.precision import precision
from softdp._expectations.mean import Expectation
from softdp._linear.refinement import Accuracy
from softdp._solvers import engine
from softdp._solvers.bellman import BellmanOperator
from softdp._solvers.task import Plan, Result, Settings

TOL_SHARE, LOOSEST = 0.1, 1e-7  # a `tol` loosens the relative error to this share of it, or to this


def linear_accuracy(settings: Settings, sizes: Array) -> Accuracy:
    """How well to solve a system whose entries have about these `[..., S]` sizes, or none if 0."""
    aim, one = precision(sizes.dtype).aim, jnp.ones((1,) * (sizes.ndim - 1), sizes.dtype)
    if settings.tol is not None:
        return Accuracy(jnp.maximum(aim, jnp.minimum(TOL_SHARE * settings.tol, LOOSEST)), one)
    smallest = jnp.where(sizes > 0, sizes, jnp.inf).min(-1)
    return Accuracy(aim * one, lax.stop_gradient(jnp.maximum(sizes.max(-1) / smallest, 1)))


def discounted_next_value(operator: BellmanOperator, value: Array) -> Array:
    """γ(1 − exit_prob) PV over a batch: `[..., S]` to `[..., S, A]`."""
    return operator.by_lane(
        lambda own, v: own.continuation * own.kernel.expected_next_value(v), value
    )


def invert(
    plan: Plan,
    operator: BellmanOperator,
    policy: Array,
    rhs: Array,
    accuracies: tuple[Accuracy, Accuracy],
    transposed: bool = False,
) -> Array:
    """(I − γP_π)⁻¹ rhs or its transpose over a batch, differentiable in every argument.

    The accuracies are those of solves with the matrix, and with its transpose.
    """
    rank = rhs.ndim - 1
    rhs = jnp.broadcast_to(
        rhs, (*batch_of((operator, policy, rhs, accuracies), rank), rhs.shape[-1])
    )

    @lenient
    def system(x: Array) -> Array:
        gain = x.mean(-1, keepdims=True) if "average" in plan.criteria else 0
        return x + gain - total(policy * discounted_next_value(operator, x), rank + 1)

    def matvec(x: Array) -> Array:
        # Going through JAX's derivatives marks the loops in a kernel as linear, so that they
        # can be transposed.
        if transposed:
            return jax.vjp(system, jnp.zeros_like(x))[1](x)[0]
        return jax.linearize(system, jnp.zeros_like(x))[1](x)

    def solver(flipped: bool) -> Callable:
        return lambda _, b: engine.solve_linear(
            plan, operator, policy, b, accuracies[flipped], flipped
        )

    return lax.custom_linear_solve(matvec, rhs, solver(transposed), solver(not transposed))


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def fixed_point(plan: Plan, operator: BellmanOperator, settings: Settings) -> Result:
    """`engine.solve`, with derivatives of `value`, `advantage` and `gain`."""
    return engine.solve(plan, operator, settings)


def _attaining_probs(operator: BellmanOperator, value: Array) -> Array:
    return operator.prepared().expectation.attaining_probs(operator.kernel, value)


@lenient
def _fixed_point_jvp(plan: Plan, primals: tuple, tangents: tuple) -> tuple[Result, Result]:
    operator, settings = primals
    result, regulariser = fixed_point(plan, operator, settings), operator.regulariser
    value = jnp.where(jnp.isfinite(result.value), result.value, 0)
    axis, alpha = value.ndim, operator.batch_temperature()
    policy = regulariser.policy(result.advantage, alpha, operator.log_weights, axis)
    live = jnp.asarray(True if operator.terminal is None else ~operator.terminal)
    infinite = result.value == jnp.inf
    linear = operator._replace(held=None if result.resting is None else result.resting | infinite)
    if not operator.expectation.is_linear:  # a small change in V acts through the rows that attain
        probs = operator.by_lane(_attaining_probs, value)
        kernel = dataclasses.replace(operator.kernel, probs=probs)  # type: ignore[type-var]
        linear = linear._replace(kernel=kernel, expectation=Expectation())

    def bonus(own: BellmanOperator) -> Array:
        return own.batch_temperature()[..., 0] * regulariser.bonus(policy, own.log_weights, axis)

    def action_values(own: BellmanOperator) -> Array:
        return own._replace(terminal=None).by_lane(BellmanOperator.action_values, value)

    q = tangent_of(action_values, operator, tangents[0])
    # The greedy policy is a maximiser, so its own change does not move the backup.
    push = jnp.where(
        live, (policy * q).sum(axis) + tangent_of(bonus, operator, tangents[0]), q[..., 0]
    )
    if result.resting is not None:  # what happens from there on has no derivative, and is left out
        push, live = jnp.where(result.resting & ~infinite, 0, push), live & ~result.resting
    sized = live & (result.gain is None)  # a bias has no size of its own
    sizes = jnp.where(sized, jnp.maximum(jnp.abs(value), jnp.abs(operator.rewards).min(-1)), 0)
    accuracy = linear_accuracy(settings, sizes)
    moved = jnp.where(live, invert(plan, linear, policy, push, (accuracy, accuracy)), push)
    advantage, gain = q + discounted_next_value(linear, moved) - moved[..., None], None
    if result.gain is not None:  # the bias is known up to a constant, and its mean carries the gain
        gain = moved.mean(-1)
        advantage -= gain[..., None, None]
    advantage = jnp.where((result.advantage > -jnp.inf) & live[..., None], advantage, 0)
    if result.resting is not None:
        moved = spoilt_tangent(moved, infinite)
    still = zero_from_primal(result, symbolic_zeros=True)
    return result, still._replace(value=moved, advantage=advantage, gain=gain)


fixed_point.defjvp(_fixed_point_jvp, symbolic_zeros=True)
