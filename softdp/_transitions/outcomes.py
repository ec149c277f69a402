"""Outcomes list what each step may pay, for a model whose rewards depend on how a step turns out.

Only risk reads them. Every other solver needs just the expected reward of each state and action.
"""

from softdp._core.arrays import AnyArray
from softdp._core.records import record


@record
class Outcomes:
    """K outcomes for each state and action. Every leaf leads with the model's batch axes.

    All numbers are finite. The rows of forbidden actions and of terminal states mean nothing.
    """

    next_states: AnyArray | None  # [S, A, K]; S is an ending. If None, outcome k leads to state k.
    probs: AnyArray  # [S, A, K]; a row sums to 1, with its endings
    rewards: AnyArray  # [S, A, K]


@record
class Averaged:
    """This stands for outcomes whose rewards differed, but of which only the mean was kept."""
