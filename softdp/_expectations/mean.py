"""An expectation says what a row of outcomes is worth. This one takes the plain mean.

The methods see one block: the kernel of one model, and `[S, L]` values.
"""

from typing import ClassVar

import jax.numpy as jnp
from jax import Array

from softdp._core.records import record
from softdp._transitions.base import Choice, Kernel


@record
class Expectation:
    """Σ P V. A subclass must also be monotone, and commute with adding a constant to V."""

    is_linear: ClassVar[bool] = True
    takes_differences: ClassVar[bool] = False

    @property
    def parameter(self) -> Array | None:
        """What a sweep may be continued along. Above 0, it makes the expectation pessimistic."""
        return None

    def prepared(self, kernel: Kernel, discount: Array) -> tuple[Array | None, "Expectation"]:
        """What the outcomes' own rewards add to each pair, and the expectation that is left."""
        return None, self

    def next_value(self, kernel: Kernel, value: Array) -> Array:
        """`[S, A, L]`: what each row is worth."""
        return kernel.expected_next_value(value)

    def around(self, kernel: Kernel, anchor: Array) -> tuple[Array, "Expectation"]:
        """Split the worth of `anchor + x`, less the state's own anchor, into two parts.

        The first is that for x = 0, rounded only in proportion to the values next to the state.
        The second is the expectation that gives the rest from x.
        """
        return kernel.expected_change(anchor), self

    def neutral_around(self, kernel: Kernel, zeros: Array) -> "Expectation":
        """What `around` gives for an anchor of 0, in the same shapes, without the work."""
        return self

    def scaled(self, factor: Array) -> "Expectation":
        """The expectation for values that are this many times larger."""
        return self

    def attaining_probs(self, kernel: Kernel, value: Array) -> Array:
        """`[S, A, K, L]`: the derivative of each row's worth, if the expectation is not linear."""
        raise NotImplementedError

    def chain(self, kernel: Kernel, value: Array, choice: Choice) -> tuple[Kernel, Choice]:
        """The kernel and the weights that linearise a backup of this value, given its choice."""
        return kernel, choice

    def without_lost(self, value: Array, lost: Array) -> Array:
        """The values, with a finite number standing for those that are −inf, as `lost` marks."""
        return jnp.where(lost, 0, value)

    def loses(self, kernel: Kernel, lost: Array) -> Array:
        """Which rows are worth −inf, given that the states marked with a 1 are."""
        return kernel.expected_next_value(lost) > 0


@record
class MeanOfChanges(Expectation):
    """The same mean, for which a backup takes each V(s') − V(s) first.

    That is slower, but rounds nothing where V is flat. At γ = 1 a policy may stay in such a region
    for so long that any rounding there would add up to more than the values.
    """

    takes_differences: ClassVar[bool] = True
