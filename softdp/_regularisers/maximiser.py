"""A maximiser holds the kernels that find the maximum over π of Σ π Q + α H(π).

In every method, the actions lie on `axis`, the other arguments broadcast against `q`, and a `q` of
−inf forbids the action. `log_weights` is None if the model has no action weights.
"""

import abc
import functools

import jax
import jax.numpy as jnp
from jax import Array, lax

from softdp._backend.kernels import largest, materialised, total


class Maximiser(abc.ABC):
    """What the solvers need of H. All but `maximum` is differentiable for any α from 0 up."""

    @abc.abstractmethod
    def maximum(self, q: Array, alpha: Array, log_weights: Array | None, axis: int) -> Array:
        """The maximum, which is that of `q` at α = 0."""

    @abc.abstractmethod
    def policy(self, q: Array, alpha: Array, log_weights: Array | None, axis: int) -> Array:
        """The π that attains it. At α = 0 it is split over the actions that tie."""

    def log_policy(self, q: Array, alpha: Array, log_weights: Array | None, axis: int) -> Array:
        """The logarithm of `policy`, finite if possible where that merely underflows."""
        policy = self.policy(q, alpha, log_weights, axis)
        return jnp.where(policy > 0, jnp.log(jnp.where(policy > 0, policy, 1)), -jnp.inf)

    @abc.abstractmethod
    def bonus(self, policy: Array, log_weights: Array | None, axis: int) -> Array:
        """H(π)."""

    def greedy_bonus(self, q: Array, alpha: Array, log_weights: Array | None, axis: int) -> Array:
        """The `bonus` of `policy`, if possible without the digits that a detour loses."""
        return self.bonus(self.policy(q, alpha, log_weights, axis), log_weights, axis)

    @abc.abstractmethod
    def bounds(self, actions: int, largest_log_weight: Array | float) -> tuple[Array | float, ...]:
        """The most that |H| can be, and the most roundings of α by which `maximum` can be off."""

    def value(self, q: Array, alpha: Array, log_weights: Array | None, axis: int) -> Array:
        """`maximum`, with derivatives."""
        return _value(self, axis, q, alpha, log_weights)

    def policy_value(
        self, policy: Array, q: Array, alpha: Array, log_weights: Array | None, axis: int
    ) -> Array:
        """Σ π q + α H(π), for any policy."""
        bonus = alpha * jnp.expand_dims(self.bonus(policy, log_weights, axis), axis)
        return expectation(policy, q, axis) + bonus.squeeze(axis)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _value(regulariser: Maximiser, axis: int, *arguments: Array | None) -> Array:
    return regulariser.maximum(*arguments, axis)  # type: ignore[arg-type, call-arg]


@_value.defjvp
def _value_jvp(regulariser: Maximiser, axis: int, primals: tuple, tangents: tuple) -> tuple:
    """The policy is a maximiser, so its own change does not move the maximum."""
    policy = regulariser.policy(*primals, axis)  # type: ignore[call-arg]
    held = functools.partial(regulariser.policy_value, policy, axis=axis)
    return _value(regulariser, axis, *primals), jax.jvp(held, primals, tangents)[1]


def expectation(policy: Array, q: Array, axis: int) -> Array:
    """Σ π q, where a forbidden action that is never taken counts for nothing."""
    return total(policy * jnp.where((policy == 0) & ~jnp.isfinite(q), 0.0, q), axis)


def scaled_advantage(q: Array, alpha: Array, axis: int, floor: float) -> Array:
    """(q − max q)/α, no lower than −floor. At α = 0 an action that ties has 0."""
    q, info, soft = materialised(q), jnp.finfo(q.dtype), alpha > 0
    best = lax.stop_gradient(largest(q, axis, keepdims=True))
    advantage, alpha = q - best, jnp.where(soft, alpha, 1.0)
    fixed, tie = lax.stop_gradient(alpha), 2 * info.eps * jnp.abs(best) + 4 * info.tiny
    lost = (advantage < -jnp.where(soft, floor * fixed, tie)) | (advantage == -jnp.inf)
    scaled = jnp.where(lost, 0.0, advantage) * (soft / fixed)
    # The last factor is 1. It carries the derivative in α, which would overflow as 1/α².
    return jnp.where(lost, -floor, scaled * (1 / (alpha / fixed)))
