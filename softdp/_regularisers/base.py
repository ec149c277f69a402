"""A `Regulariser` is what users choose or write. The solvers see it through a `Maximiser`."""

import abc

import jax.numpy as jnp
from jax import Array

from softdp._regularisers.maximiser import Maximiser


class Regulariser(abc.ABC):
    """The base class of a concave bonus H on policies, so that V = max over π of Σ π Q + α H(π).

    Subclass it with two JAX functions of one state, `bonus` and `policy`. The error bound rests on
    their agreeing, so they are tested against each other once for each number of actions and
    precision. softdp handles forbidden actions and α = 0.

    Example:
        Twice the entropy acts like twice the temperature.

        >>> import jax
        >>> import softdp
        >>> class Doubled(softdp.Regulariser):
        ...     def bonus(self, policy):
        ...         return 2 * jax.scipy.special.entr(policy).sum()
        ...
        ...     def policy(self, q, alpha):
        ...         return jax.nn.softmax(q / (2 * alpha))
        >>> print(f"{softdp.soft_policy([1.0, 0.0], 0.5, regulariser=Doubled())[0]:.3f}")
        0.731
    """

    @abc.abstractmethod
    def bonus(self, policy: Array) -> Array:
        """Measure H(π).

        Args:
            policy: `[A]` probabilities, of which some may be 0.

        Returns:
            A finite scalar, which must be 0 for a deterministic policy.
        """

    @abc.abstractmethod
    def policy(self, q: Array, alpha: Array) -> Array:
        """Find the policy that maximises Σ π q + α H(π).

        Args:
            q: `[A]` finite action values.
            alpha: A scalar above 0.

        Returns:
            `[A]` probabilities.
        """

    def value(self, q: Array, alpha: Array) -> Array:
        """Find the maximum of Σ π q + α H(π). A subclass need not define this.

        Args:
            q: `[A]` finite action values.
            alpha: A scalar above 0.

        Returns:
            A scalar.
        """
        policy = self.policy(q, alpha)
        return jnp.sum(policy * q) + alpha * self.bonus(policy)

    def _maximiser(self) -> Maximiser | None:
        """The tuned kernels of a regulariser that softdp provides."""
        return None
