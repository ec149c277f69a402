"""A `Regulariser` is what users choose or write. The solvers see it through a `Maximiser`."""

import abc

import jax.numpy as jnp
from jax import Array

from softdp._regularisers.maximiser import Maximiser


class Regulariser(abc.ABC):
    """A concave bonus H on policies, so that V = max over π of Σ π Q + α H(π).

    Subclass it with two JAX functions of one state. They are checked against each other once for
    each number of actions and precision, since the error bound rests on them.
    """

    @abc.abstractmethod
    def bonus(self, policy: Array) -> Array:
        """H(π) for `[A]` probabilities. It must be 0 for a deterministic policy."""

    @abc.abstractmethod
    def policy(self, q: Array, alpha: Array) -> Array:
        """The `[A]` probabilities that maximise Σ π q + α H(π), for finite `q` and α > 0."""

    def value(self, q: Array, alpha: Array) -> Array:
        """That maximum."""
        policy = self.policy(q, alpha)
        return jnp.sum(policy * q) + alpha * self.bonus(policy)

    def _maximiser(self) -> Maximiser | None:
        """The tuned kernels of a regulariser that softdp provides."""
        return None
