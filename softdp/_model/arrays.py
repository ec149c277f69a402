"""This is the form in which a validated model is kept, and which the solvers read."""

import dataclasses

import jax
import jax.numpy as jnp
from jax import Array, lax

from softdp._core.arrays import AnyArray, concrete
from softdp._core.records import record, static
from softdp._transitions.base import Format
from softdp._transitions.outcomes import Averaged, Outcomes


@record
class ModelArrays:
    """Every leaf has all the batch axes, of length one where it is shared.

    In a `timed` model, every leaf has a time axis after those, likewise. A terminal state is kept
    as an ordinary one whose only action pays nothing and exits.
    """

    kernel: Format  # each row sums to 1: the successor, given that the episode goes on
    rewards: Array  # [S, A]; −inf exactly where the action is forbidden
    discount: Array  # if each state has its own, the largest
    one_minus_discount: Array  # taken before any cast
    roundings: Array  # see `Rows`
    roundoff: Array  # of the narrowest precision that these numbers have been through
    valid: Array
    underflow: Array  # whether some chance was too small for this precision
    exit_prob: Array | None  # [S, A]
    terminal: Array | None  # [S]
    log_weights: Array | None  # [S, A]
    initial: Array | None  # [S]
    final_value: Array | None  # [S]
    terminal_value: Array | None  # [S]; 0 in the other states
    state_discount: Array | None  # [S]
    state_one_minus_discount: Array | None  # [S]
    horizon: int | None = static()
    criteria: tuple[str, ...] = static()  # see `criteria_for`
    timed: bool = static(default=False)
    outcomes: Outcomes | Averaged | None = None  # None if no reward depends on the outcome

    @property
    def rank(self) -> int:
        """The number of batch axes."""
        return self.discount.ndim - self.timed

    def with_time(self) -> "ModelArrays":
        """The same model, timed."""
        if self.timed:
            return self
        index = (slice(None),) * self.rank + (None,)
        return dataclasses.replace(jax.tree.map(lambda x: x[index], self), timed=True)

    def at(self, time: Array | int) -> "ModelArrays":
        """The model that has the arrays of this step at every step."""
        if not self.timed:
            return self
        rank = self.rank

        def now(x: Array) -> Array:
            return lax.dynamic_index_in_dim(x, time if x.shape[rank] > 1 else 0, rank, False)

        valid, underflow = self.valid.all(rank), self.underflow.any(rank)
        return dataclasses.replace(
            jax.tree.map(now, self), timed=False, valid=valid, underflow=underflow
        )

    def paid_at_the_end(self) -> Array | None:
        """The `[..., S]` values after the last step of a horizon, unless they are all 0."""
        parts = [x for x in (self.final_value, self.terminal_value) if x is not None]
        if not parts:
            return None
        paid = sum(parts[1:], parts[0])
        return jnp.squeeze(paid, self.rank) if self.timed else paid


def criteria_for(one_minus_discount: AnyArray, horizon: int | None) -> tuple[str, ...]:
    """The criteria that a solve of these lanes can need. A traced discount needs both."""
    known = concrete(one_minus_discount)
    if horizon is not None or (known is not None and known.all()):
        return ("discounted",)
    return ("discounted", "total") if known is None or known.any() else ("total",)
