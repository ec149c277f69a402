"""This module builds De Moor's perishable inventory problem as a structured operator."""

__lazy_modules__ = ["scipy"]

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import ArrayLike
from scipy import sparse, special

from softdp._backend.kernels import materialised
from softdp._build.outcomes import with_outcomes
from softdp._core.arrays import namespace
from softdp._core.checks import count
from softdp._core.memory import require_memory
from softdp._model.mdp import MDP
from softdp._transitions.operator import Operator
from softdp._transitions.outcomes import Averaged
from softdp._transitions.ragged import from_csr
from softdp._transitions.sparse import Sparse, weighted_rows
from softdp.problems._arguments import number

# These are the figures of De Moor, Gijsbrechts and Boute.
MOST_DEMAND = 100
DEMAND_SHAPE = 4  # of the Gamma distribution
ORDER_COST, SHORTAGE_COST = 3.0, 5

PAIR_BYTES = 80.0  # the rewards, the rows' scales and the copies made to check them
DEMANDS_PER_NANOSECOND = 4  # roughly, in a backup of one pair


def inventory(
    life: int = 2,
    lead_time: int = 1,
    discount: ArrayLike = 0.99,
    *,
    issue: str = "lifo",
    waste_cost: ArrayLike = 7.0,
    max_order: int = 10,
) -> MDP:
    """Build the problem of ordering a perishable good (De Moor, Gijsbrechts and Boute, 2022).

    The action is the number of units to order. The state lists the `lead_time - 1` orders in
    transit, newest first, and then the stock of each age, freshest first, numbered as by
    `TupleSpace`. Demand is a rounded Gamma(4, 1) variable. A unit costs 3 to order, 5 if it is
    short and 1 to keep for a step.

    Args:
        life: The number of steps for which a unit can be sold.
        lead_time: The number of steps that an order takes to arrive.
        discount: `[...]`, in [0, 1].
        issue: `"lifo"` meets demand from the freshest stock, and `"fifo"` from the oldest.
        waste_cost: What a unit costs if it expires.
        max_order: The largest order.

    Returns:
        An `MDP` with `(max_order + 1) ** (life + lead_time - 1)` states. Its transitions are an
        `Operator`.

    Raises:
        TooLargeError: If the model does not fit in memory.

    Example:
        >>> import softdp
        >>> mdp = softdp.problems.inventory(life=2, max_order=10)
        >>> empty = softdp.TupleSpace(11, 11).encode(0, 0)
        >>> print(mdp.num_states, f"{mdp.rewards[empty, 2]:.1f}")  # 2 ordered, and 4 short
        121 -26.0
    """
    if issue not in ("lifo", "fifo"):
        raise ValueError(f'issue must be "lifo" or "fifo", got {issue!r}')
    life, lead_time = count("life", life), count("lead_time", lead_time)
    max_order, waste_cost = count("max_order", max_order), number("waste_cost", waste_cost)
    levels = max_order + 1
    stocks, transits = levels**life, levels ** (lead_time - 1)
    what = f"an inventory model with {stocks * transits:,} states"
    require_memory(
        stocks * transits * levels * PAIR_BYTES, what, "Shorten the life or the lead time."
    )
    below = special.gammainc(DEMAND_SHAPE, np.arange(MOST_DEMAND) + 0.5)
    chances = np.diff(below, prepend=0, append=1)

    # What demand does to the stock depends on neither the order nor the goods in transit.
    stock = np.stack(np.unravel_index(np.arange(stocks), (levels,) * life))
    served_first = np.cumsum(stock, 0) if issue == "lifo" else np.cumsum(stock[::-1], 0)[::-1]
    places = levels ** np.arange(life - 2, -1, -1)
    most = min(life * max_order, MOST_DEMAND)  # any more demand also empties the shelves
    lumped = np.append(chances[:most], chances[most:].sum())
    short = np.maximum(np.arange(MOST_DEMAND + 1) - np.arange(life * max_order + 1)[:, None], 0)
    costs, survivors = SHORTAGE_COST * (short @ chances)[stock.sum(0)], []
    for demand, chance in enumerate(lumped):
        left = np.clip(served_first - demand, 0, stock)
        costs = costs + chance * (waste_cost * left[-1] + left[:-1].sum(0))
        survivors.append(places @ left[:-1])
    entries = np.tile(lumped, stocks), np.stack(survivors, 1).ravel()
    ageing = sparse.csr_array((*entries, np.arange(stocks + 1) * len(lumped)))
    ageing.sum_duplicates()

    rewards = -(namespace(costs).tile(costs, transits)[:, None] + ORDER_COST * np.arange(levels))
    table = from_csr(ageing, 1, padded=True)
    params = jax.tree.map(lambda x: x[:, 0], table)
    operator = Operator(
        _expectation(levels, transits), params, terms=most + 1, _work=most / DEMANDS_PER_NANOSECOND
    )
    return with_outcomes(MDP(operator, rewards, discount), Averaged())


@functools.cache
def _expectation(levels: int, transits: int) -> Callable[[Sparse, Array], Array]:
    """The operator's function, from `[S]` to `[S, A]`. Equal sizes share compiled programs."""

    def expect(ageing: Sparse, value: Array) -> Array:
        # The next state is (order, goods in transit, surviving stock), so one pass over the table
        # serves every order and transit at once.
        by_survivors = materialised(value.reshape(levels * transits, -1).T)
        expected_next_value = weighted_rows(ageing.next_states, ageing.probs, by_survivors)
        expected_next_value = materialised(expected_next_value).reshape(-1, levels, transits)
        return jnp.transpose(expected_next_value, (2, 0, 1)).reshape(-1, levels)

    return expect
