"""This is the host's side of the sparse direct solver, in NumPy and SciPy alone.

I − γP_π is diagonally dominant, so it needs no pivoting, and its fill-in can be estimated from
its pattern before any work is done.
"""

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import reverse_cuthill_mckee
from scipy.sparse.linalg import splu

from softdp._backend.profile import HostCosts
from softdp._linear.system import DEFLATED_SHIFT, Request
from softdp._transitions.base import Kernel

COSTS = HostCosts()
MOST_FILL = 3e8  # entries in the envelope; more would take gigabytes
NEGLIGIBLE = 1e-18  # a weight below the rounding of the diagonal only adds fill-in
HUB = 16  # a state with this many times the mean number of neighbours is a hub
NARROW = 8  # a band this narrow on average is as good as any order that SuperLU could find


def solve(kernel: Kernel, request: Request, transposed: bool) -> tuple[np.ndarray, np.ndarray]:
    """Factorise the lanes whose estimated price is within their allowance."""
    assert kernel.entries is not None
    states, actions, _ = request.weights.shape
    pairs, successors, probs = map(np.asarray, kernel.entries())
    diagonal = np.arange(states, dtype=np.int32)
    x, prices = np.full_like(request.rhs, np.nan), np.zeros_like(request.allowance)
    declined = 0.0
    for lane in np.flatnonzero(request.wanted):
        allowance = float(request.allowance[lane])
        if declined > allowance:  # lanes of one model fill in much alike
            prices[lane] = declined
            continue
        weights = probs * request.weights[..., lane].ravel()[pairs]
        used = np.flatnonzero(weights > NEGLIGIBLE)
        rows, columns = pairs[used] // actions, successors[used]
        prices[lane], place = _plan(rows, columns, states, allowance)
        if prices[lane] > allowance:
            declined = prices[lane]
            continue
        ordering = "MMD_AT_PLUS_A" if place is None else "NATURAL"
        place = diagonal if place is None else place
        raised = DEFLATED_SHIFT if request.deflated[lane] else 2 * float(np.finfo(probs.dtype).eps)
        entries = np.append(-weights[used], np.full(states, 1 + raised))
        where = np.append(place[rows], diagonal), np.append(place[columns], diagonal)
        flipped = sparse.csr_array((entries, where), shape=(states, states)).T  # quicker to sort
        try:
            factors = splu(flipped, ordering, 0, 1, 1, {"SymmetricMode": True})
        except (RuntimeError, MemoryError):
            prices[lane] = np.inf
            continue
        rhs = np.empty(states)
        rhs[place] = request.rhs[:, lane]
        answer = factors.solve(rhs, "N" if transposed else "T")[place]
        x[:, lane] = answer - answer.mean() * request.deflated[lane]
    return x, prices


def _plan(
    rows: np.ndarray, columns: np.ndarray, states: int, allowance: float
) -> tuple[float, np.ndarray | None]:
    """The nanoseconds that a factorisation should take, and each state's place in its order.

    Hubs, such as a state that every other can reset to, go last, where they fill in little.
    Without hubs or a narrow band, the order is left to SuperLU, which then beats the envelope.
    """
    entries = len(rows)
    degree = np.bincount(rows, minlength=states) + np.bincount(columns, minlength=states)
    hub = degree > HUB * (entries / states + 1)
    hubs, local = np.count_nonzero(hub), ~(hub[rows] | hub[columns])
    rows, columns = rows[local], columns[local]

    def plan(order: np.ndarray) -> tuple[float, np.ndarray | None]:
        place, last = np.empty(states, np.int32), hub[order]
        place[np.append(order[~last], order[last])] = np.arange(states)
        i, j, widths = place[rows], place[columns], np.zeros(states, np.int32)
        np.maximum.at(widths, np.maximum(i, j), np.abs(i - j))
        wide = widths + float(hubs)
        fill, banded = wide.sum(), hubs > 0 or wide.mean() < NARROW
        operation = COSTS.banded_operation if banded else COSTS.ordered_operation
        price = COSTS.call + COSTS.entry * entries + COSTS.fill * fill + operation * (wide**2).sum()
        return np.inf if fill > MOST_FILL else price, place if banded else None

    natural = plan(np.arange(states))
    if natural[0] <= min(allowance, COSTS.guessed_call + COSTS.reordering * entries):
        return natural
    graph = sparse.csr_array((np.ones(len(rows), bool), (rows, columns)), shape=(states, states))
    return min(natural, plan(reverse_cuthill_mckee(graph)), key=lambda option: option[0])
