"""This is the form in which a validated model is kept, and which the solvers read."""

from jax import Array

from softdp._core.arrays import AnyArray, concrete
from softdp._core.records import record, static
from softdp._transitions.base import Format


@record
class ModelArrays:
    """Every leaf has all the batch axes, of length one where it is shared.

    A terminal state is kept as an ordinary one whose only action pays nothing and exits.
    """

    kernel: Format  # each row sums to 1: the successor, given that the episode goes on
    rewards: Array  # [S, A]; −inf exactly where the action is forbidden
    discount: Array
    one_minus_discount: Array  # taken before any cast
    roundings: Array  # see `Rows`
    roundoff: Array  # of the narrowest precision that these numbers have been through
    valid: Array
    exit_prob: Array | None  # [S, A]
    terminal: Array | None  # [S]
    log_weights: Array | None  # [S, A]
    initial: Array | None  # [S]
    final_value: Array | None  # [S]
    horizon: int | None = static()
    criteria: tuple[str, ...] = static()  # see `criteria_for`


def criteria_for(one_minus_discount: AnyArray, horizon: int | None) -> tuple[str, ...]:
    """The criteria that a solve of these lanes can need. A traced discount needs both."""
    known = concrete(one_minus_discount)
    if horizon is not None or (known is not None and known.all()):
        return ("discounted",)
    return ("discounted", "total") if known is None or known.any() else ("total",)
