"""A regulariser H sets the value of a state: the maximum over π of Σ π Q + α H(π).

In every method, the actions lie on `axis`, the other arguments broadcast against `q`, and a `q` of
−inf forbids the action. `log_weights` is None if the model has no action weights.
"""

import abc
import functools

import jax
import jax.numpy as jnp
from jax import Array

from softdp._backend.kernels import total


class Regulariser(abc.ABC):
    """What the solvers need of H. All but `maximum` is differentiable for any α from 0 up."""

    @abc.abstractmethod
    def maximum(self, q: Array, alpha: Array, log_weights: Array | None, axis: int) -> Array:
        """The maximum, which is that of `q` at α = 0."""

    @abc.abstractmethod
    def policy(self, q: Array, alpha: Array, log_weights: Array | None, axis: int) -> Array:
        """The π that attains it. At α = 0 it is split over the actions that tie."""

    @abc.abstractmethod
    def log_policy(self, q: Array, alpha: Array, log_weights: Array | None, axis: int) -> Array:
        """The logarithm of `policy`, which stays finite where the policy merely underflows."""

    @abc.abstractmethod
    def bonus(self, policy: Array, log_weights: Array | None, axis: int) -> Array:
        """H(π)."""

    @abc.abstractmethod
    def greedy_bonus(self, q: Array, alpha: Array, log_weights: Array | None, axis: int) -> Array:
        """The `bonus` of `policy`, without the loss of digits that a detour through it brings."""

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
def _value(regulariser: Regulariser, axis: int, *arguments: Array | None) -> Array:
    return regulariser.maximum(*arguments, axis)  # type: ignore[arg-type, call-arg]


@_value.defjvp
def _value_jvp(regulariser: Regulariser, axis: int, primals: tuple, tangents: tuple) -> tuple:
    """The policy is a maximiser, so its own change does not move the maximum."""
    policy = regulariser.policy(*primals, axis)  # type: ignore[call-arg]
    held = functools.partial(regulariser.policy_value, policy, axis=axis)
    return _value(regulariser, axis, *primals), jax.jvp(held, primals, tangents)[1]


def expectation(policy: Array, q: Array, axis: int) -> Array:
    """Σ π q, where a forbidden action that is never taken counts for nothing."""
    return total(policy * jnp.where((policy == 0) & ~jnp.isfinite(q), 0.0, q), axis)
