"""Shannon entropy, H = −Σ π log(π/w), gives the soft maximum α log Σ w exp(Q/α)."""

import dataclasses
import math

import jax
import jax.numpy as jnp
from jax import Array, lax

from softdp._backend.kernels import largest, materialised, total
from softdp._regularisers.base import Regulariser
from softdp._regularisers.maximiser import Maximiser, scaled_advantage

UNDERFLOW = 2000.0  # exp(−this) is 0, even after the largest weight has multiplied it
# In units of α, the soft maximum is off by one rounding for each action, and by these.
FIXED_ROUNDINGS, ROUNDINGS_PER_NAT = 6, 12


@dataclasses.dataclass(frozen=True)
class Shannon(Regulariser):
    """The entropy H = −Σ π log π, which is the default `Regulariser`.

    Its policy is softmax(Q/α), so every allowed action keeps some probability. It is the only
    regulariser that takes action weights.

    Example:
        >>> import softdp
        >>> print(softdp.soft_policy([1.0, 0.5, -1.0], 1.0, regulariser=softdp.Shannon()).round(2))
        [0.57 0.35 0.08]
    """

    def bonus(self, policy: Array) -> Array:
        return LogSumExp().bonus(policy, None, 0)

    def policy(self, q: Array, alpha: Array) -> Array:
        return LogSumExp().policy(q, jnp.asarray(alpha, q.dtype), None, 0)

    def _maximiser(self) -> Maximiser | None:
        return LogSumExp() if type(self) is Shannon else None


SHANNON = Shannon()


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class LogSumExp(Maximiser):
    """The entropy against the action weights, whose policy is w exp((Q − V)/α)."""

    # A nearly deterministic policy's entropy may be all that a state collects. Keeping its digits
    # costs a second sum, which only the default accuracy needs.
    keeps_tiny_bonus: bool = True

    def maximum(self, q: Array, alpha: Array, log_weights: Array | None, axis: int) -> Array:
        if log_weights is not None:
            q = q + alpha * log_weights
        q = materialised(q)  # if XLA computed q twice, a tiny α would magnify the difference
        best = largest(q, axis, keepdims=True)
        logits = (q - best) * (1 / jnp.maximum(alpha, jnp.finfo(q.dtype).tiny))
        odds = jnp.exp(jnp.where(q >= best, 0.0, logits))  # even if both are −inf
        mass = total(odds, axis, keepdims=True)
        log_mass = jnp.log(mass)
        if self.keeps_tiny_bonus:  # near 1, two terms of the series of log(1 + x) are more exact
            others = total(jnp.where(odds < 1, odds, 0.0), axis, keepdims=True)
            near = mass < 1 + jnp.finfo(q.dtype).eps ** (1 / 3)
            log_mass = jnp.where(near, others - others * others / 2, log_mass)
        return (best + alpha * log_mass).squeeze(axis)

    def policy(self, q: Array, alpha: Array, log_weights: Array | None, axis: int) -> Array:
        odds = jnp.exp(_logits(q, alpha, log_weights, axis, UNDERFLOW))
        return odds / total(odds, axis, keepdims=True)

    def log_policy(self, q: Array, alpha: Array, log_weights: Array | None, axis: int) -> Array:
        floor = math.sqrt(jnp.finfo(q.dtype).max)  # far down, but its products are still finite
        logits = _logits(q, alpha, log_weights, axis, floor)
        logs = logits - jnp.log(total(jnp.exp(logits), axis, keepdims=True))
        return jnp.where((q == -jnp.inf) | ((alpha == 0) & (logs < -floor / 2)), -jnp.inf, logs)

    def bonus(self, policy: Array, log_weights: Array | None, axis: int) -> Array:
        # Below this, the second derivative of π log π would overflow.
        negligible = jnp.finfo(policy.dtype).tiny ** 0.4
        logs = jnp.log(jnp.where(policy > negligible, policy, 1.0))
        return -total(policy * (logs if log_weights is None else logs - log_weights), axis)

    def greedy_bonus(self, q: Array, alpha: Array, log_weights: Array | None, axis: int) -> Array:
        logits = _logits(q, alpha, log_weights, axis, UNDERFLOW)
        odds = jnp.exp(logits)
        unweighted = logits if log_weights is None else logits - log_weights
        mass = total(odds, axis)
        return jnp.log(mass) - total(odds * unweighted, axis) / mass

    def bounds(self, actions: int, largest_log_weight: Array | float) -> tuple[Array | float, ...]:
        nats = math.log(actions) + largest_log_weight
        return nats, actions + FIXED_ROUNDINGS + ROUNDINGS_PER_NAT * nats


def _logits(q: Array, alpha: Array, log_weights: Array | None, axis: int, floor: float) -> Array:
    """The log-odds against the likeliest action, no lower than −floor. At α = 0 a tie has 0."""
    logits = scaled_advantage(q, alpha, axis, floor)
    if log_weights is None:
        return logits
    logits = logits + log_weights
    return logits - lax.stop_gradient(largest(logits, axis, keepdims=True))
