"""De Moor's perishable inventory problem, as a structured operator."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from softdp._arrays import Array, stored
from softdp._checks import count, require_memory
from softdp._formats.operator import Operator
from softdp._formats.ragged import from_csr
from softdp._formats.sparse import weighted_rows
from softdp._mdp import MDP

MOST_DEMAND = 100


def inventory(
    life: int = 2,
    lead_time: int = 1,
    discount: Any = 0.99,
    *,
    issue: str = "lifo",
    waste_cost: float = 7.0,
    max_order: int = 10,
) -> MDP:
    """Order a perishable good (De Moor, Gijsbrechts and Boute, 2022).

    The state lists the `lead_time - 1` orders in transit, newest first, and then the stock of each
    age, freshest first; `TupleSpace` numbers them. Demand is a rounded Gamma(4, 1) variable, met
    from the freshest ("lifo") or the oldest ("fifo") stock. A unit costs 3 to order, 5 if it is
    short, 1 to keep and `waste_cost` if it expires.
    """
    from scipy import sparse, special

    if issue not in ("lifo", "fifo"):
        raise ValueError(f'issue must be "lifo" or "fifo", got {issue!r}')
    life, lead_time = count("life", life), count("lead_time", lead_time)
    max_order = count("max_order", max_order)
    levels = max_order + 1
    stocks, transits = levels**life, levels ** (lead_time - 1)
    what = f"an inventory model with {stocks * transits:,} states"
    require_memory(stocks * transits * levels * 80.0, what, "Shorten the life or the lead time.")
    below = special.gammainc(4, np.arange(MOST_DEMAND) + 0.5)
    chances = np.diff(below, prepend=0, append=1)

    # What demand does to the stock depends on neither the order nor the goods in transit.
    stock = np.stack(np.unravel_index(np.arange(stocks), (levels,) * life))
    served_first = np.cumsum(stock, 0) if issue == "lifo" else np.cumsum(stock[::-1], 0)[::-1]
    places = levels ** np.arange(life - 2, -1, -1)
    most = min(life * max_order, MOST_DEMAND)  # any more demand also empties the shelves
    lumped = np.append(chances[:most], chances[most:].sum())
    short = np.maximum(np.arange(MOST_DEMAND + 1) - np.arange(life * max_order + 1)[:, None], 0)
    costs, survivors = 5 * (short @ chances)[stock.sum(0)], []
    for demand, chance in enumerate(lumped):
        left = np.clip(served_first - demand, 0, stock)
        costs += chance * (waste_cost * left[-1] + left[:-1].sum(0))
        survivors.append(places @ left[:-1])
    entries = np.tile(lumped, stocks), np.stack(survivors, 1).ravel()
    ageing = sparse.csr_array((*entries, np.arange(stocks + 1) * len(lumped)))
    ageing.sum_duplicates()

    rewards = -np.add.outer(np.tile(costs, transits), 3.0 * np.arange(levels))
    table = from_csr(ageing, 1, padded=True)
    params = jax.tree.map(lambda x: x[:, 0], table)
    operator = Operator(_expectation(levels, transits), params, terms=most + 1, _work=most / 4)
    return MDP(operator, rewards, discount)


@functools.cache
def _expectation(levels: int, transits: int) -> Any:
    def expect(ageing: Any, value: Array) -> Array:
        # The next state is (order, goods in transit, surviving stock), so one pass over the table
        # serves every order and transit at once.
        by_survivors = stored(value.reshape(levels * transits, -1).T)
        ahead = weighted_rows(ageing.next_states, ageing.probs, by_survivors)
        ahead = stored(ahead).reshape(-1, levels, transits)
        return jnp.transpose(ahead, (2, 0, 1)).reshape(-1, levels)

    return expect
