"""The soft maximum and its policy: max at α = 0, α·logsumexp above.

Arguments broadcast against `q`, whose actions lie on `axis`. A `q` of −inf forbids the action.
Everything here is differentiable to any order, for any α from 0 up.
"""

import jax
import jax.numpy as jnp
from jax import lax

from softdp._arrays import Array, largest, stored, total

UNDERFLOW = 2000.0  # exp(−this) is 0, even after the largest weight has multiplied it


def soft_max(q: Array, alpha: Array, log_weights: Array | None, axis: int) -> Array:
    """α log Σ w exp(q/α)."""
    if log_weights is not None:
        q = q + alpha * log_weights
    q = stored(q)  # if XLA computed q twice, a tiny α would magnify the difference
    best = jnp.expand_dims(largest(q, axis), axis)
    mass = total(jnp.exp(_in_units_of(alpha, q - best, 0.0, UNDERFLOW)), axis)
    return (best + alpha * jnp.expand_dims(jnp.log(mass), axis)).squeeze(axis)


def greedy(q: Array, alpha: Array, log_weights: Array | None, axis: int) -> Array:
    """The policy w exp((q − V)/α). At α = 0 it is split over the actions that tie."""
    odds = jnp.exp(_logits(q, alpha, log_weights, axis, UNDERFLOW))
    return odds / jnp.expand_dims(total(odds, axis), axis)


def log_greedy(q: Array, alpha: Array, log_weights: Array | None, axis: int) -> Array:
    """The logarithm of `greedy`, which stays finite where the policy merely underflows."""
    floor = float(jnp.finfo(q.dtype).max) ** 0.5
    logits = _logits(q, alpha, log_weights, axis, floor)
    logs = logits - jnp.expand_dims(jnp.log(total(jnp.exp(logits), axis)), axis)
    return jnp.where((q == -jnp.inf) | ((alpha == 0) & (logs < -floor / 2)), -jnp.inf, logs)


def greedy_entropy(q: Array, alpha: Array, log_weights: Array | None, axis: int) -> Array:
    """The `entropy` of `greedy`, with one logarithm for all the actions."""
    logits = _logits(q, alpha, log_weights, axis, UNDERFLOW)
    odds = jnp.exp(logits)
    mass = total(odds, axis)
    unweighted = logits if log_weights is None else logits - log_weights
    return jnp.log(mass) - total(odds * unweighted, axis) / mass


def entropy(policy: Array, log_weights: Array | None, axis: int) -> Array:
    """−Σ π log(π/w), with 0 log 0 = 0."""
    logs = jnp.log(jnp.where(policy > jnp.finfo(policy.dtype).tiny ** 0.4, policy, 1.0))
    return -total(policy * (logs if log_weights is None else logs - log_weights), axis)


def expectation(policy: Array, q: Array, axis: int) -> Array:
    """Σ π q, where a forbidden action that is never taken counts for nothing."""
    return total(policy * jnp.where((policy == 0) & ~jnp.isfinite(q), 0.0, q), axis)


def policy_value(
    policy: Array, q: Array, alpha: Array, log_weights: Array | None, axis: int
) -> Array:
    """Σ π (q − α log(π/w))."""
    bonus = alpha * jnp.expand_dims(entropy(policy, log_weights, axis), axis)
    return expectation(policy, q, axis) + bonus.squeeze(axis)


def _logits(q: Array, alpha: Array, log_weights: Array | None, axis: int, floor: float) -> Array:
    """Log-odds against the likeliest action."""
    q = stored(q)
    best = lax.stop_gradient(jnp.expand_dims(largest(q, axis), axis))
    info = jnp.finfo(q.dtype)
    logits = _in_units_of(alpha, q - best, 2 * info.eps * jnp.abs(best) + 4 * info.tiny, floor)
    if log_weights is None:
        return logits
    logits = logits + log_weights
    return logits - lax.stop_gradient(jnp.expand_dims(largest(logits, axis), axis))


@jax.jit
def _in_units_of(alpha: Array, gap: Array, tie: Array, floor: float) -> Array:
    """gap/α for gap ≤ 0, no lower than −floor. At α = 0: 0 within `tie`, otherwise −floor."""
    soft = alpha > 0
    alpha = jnp.where(soft, alpha, 1.0)
    fixed = lax.stop_gradient(alpha)
    lost = gap < jnp.where(soft, -floor * fixed, -tie)
    scaled = jnp.where(lost | (gap == -jnp.inf), 0.0, gap) * jnp.where(soft, 1 / fixed, 0.0)
    # The last factor is 1. It carries the derivative in α, which would overflow as 1/α².
    return jnp.where(lost | (gap == -jnp.inf), -floor, scaled * (1 / (alpha / fixed)))
