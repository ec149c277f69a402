"""This is the host's side of the sparse direct solver, in NumPy and SciPy alone.

I − γP_π is diagonally dominant, so it needs no pivoting, and its fill-in can be estimated from
its pattern before any work is done.
"""

from collections.abc import Callable

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import reverse_cuthill_mckee
from scipy.sparse.linalg import splu

from softdp._backend.profile import HostCosts
from softdp._linear.system import DEFLATED_SHIFT, Request
from softdp._transitions.base import Kernel

type Inverse = Callable[[np.ndarray], np.ndarray]  # from [S, L] to [S, L]

CHORD_GAIN, MOST_CHORD_STEPS = 4, 8  # with slower or more steps, factorising anew is quicker
COSTS = HostCosts()
MOST_FILL = 3e8  # entries in the envelope; more would take gigabytes
NEGLIGIBLE = 1e-18  # a weight below the rounding of the diagonal only adds fill-in
HUB = 16  # a state with this many times the mean number of neighbours is a hub
NARROW = 8  # a band this narrow on average is as good as any order that SuperLU could find


def solve(kernel: Kernel, request: Request, transposed: bool) -> tuple[np.ndarray, np.ndarray]:
    """Solve the lanes that can afford a factorisation, or can share that of a neighbour."""
    assert kernel.entries is not None
    request = Request(*map(np.asarray, request))  # type: ignore[arg-type]
    entries = tuple(map(np.asarray, kernel.entries()))
    x, prices = np.full_like(request.rhs, np.nan), np.zeros_like(request.allowance)
    pending = np.flatnonzero(request.wanted)
    window, table = len(pending), None
    while len(pending):
        lanes = pending[:window]
        own = int(lanes[len(lanes) // 2])
        price, inverse = _factorised(
            entries, request, own, float(request.allowance[lanes].sum()), transposed
        )
        if inverse is None:  # lanes of one model fill in much alike
            prices[pending] = price / len(lanes)
            break
        x[:, lanes] = inverse(np.asarray(request.rhs[:, lanes]))
        solved = (lanes == own) | (request.goal[lanes] == np.inf)
        if not solved.all():
            pairs, successors, probs = entries
            shape = request.weights[..., 0].size, len(x)
            table = (
                sparse.csr_array((probs, (pairs, successors)), shape) if table is None else table
            )
            reached, steps = _chord(table, inverse, request, lanes, transposed, x)
            solved |= reached
            prices[lanes] += steps * COSTS.chord_entry * len(probs)
        prices[lanes[solved]] += price / solved.sum()
        x[:, lanes[~solved]] = np.nan
        pending, window = np.setdiff1d(pending, lanes[solved]), 2 * int(solved.sum())
    return x - x.mean(0) * request.deflated, prices


def _chord(
    table: sparse.csr_array,
    inverse: Inverse,
    request: Request,
    lanes: np.ndarray,
    transposed: bool,
    x: np.ndarray,
) -> tuple[np.ndarray, int]:
    """Correct these lanes of `x` with another lane's inverse, in place.

    Returns which of them reach their goal, and the number of steps.
    """
    weights, (states, actions, _) = request.weights[..., lanes], request.weights.shape
    last, going = np.ones(len(lanes)), np.ones(len(lanes), bool)
    for step in range(1, MOST_CHORD_STEPS + 1):
        own = x[:, lanes]
        if transposed:
            moved = table.T @ (weights * own[:, None]).reshape(states * actions, -1)
        else:
            moved = np.einsum("sal,sal->sl", weights, (table @ own).reshape(weights.shape))
        residual = request.rhs[:, lanes] - own + moved
        residual -= residual.mean(0) * request.deflated[lanes]
        size = np.abs(residual).max(0)
        reached = size <= request.goal[lanes]
        going &= ~reached & (size * CHORD_GAIN <= last)
        if step == MOST_CHORD_STEPS or not going.any():
            break
        x[:, lanes[going]] += inverse(residual[:, going])
        last = size
    return reached, step


def _factorised(
    entries: tuple[np.ndarray, ...], request: Request, lane: int, allowance: float, transposed: bool
) -> tuple[float, Inverse | None]:
    """The price of factorising one lane, and its inverse if that is within the allowance."""
    (pairs, successors, probs), (states, actions, _) = entries, request.weights.shape
    diagonal = np.arange(states, dtype=np.int32)
    weights = probs * request.weights[..., lane].ravel()[pairs]
    used = np.flatnonzero(weights > NEGLIGIBLE)
    rows, columns = pairs[used] // actions, successors[used]
    price, place = _plan(rows, columns, states, allowance)
    if price > allowance:
        return price, None
    ordering = "MMD_AT_PLUS_A" if place is None else "NATURAL"
    place = diagonal if place is None else place
    raised = DEFLATED_SHIFT if request.deflated[lane] else 2 * float(np.finfo(probs.dtype).eps)
    amounts = np.append(-weights[used], np.full(states, 1 + raised))
    where = np.append(place[rows], diagonal), np.append(place[columns], diagonal)
    flipped = sparse.csr_array((amounts, where), shape=(states, states)).T  # quicker to sort
    try:
        factors = splu(flipped, ordering, 0, 1, 1, {"SymmetricMode": True})
    except (RuntimeError, MemoryError):
        return np.inf, None

    def inverse(rhs: np.ndarray) -> np.ndarray:
        ordered = np.empty(rhs.shape, order="F")
        ordered[place] = rhs
        x = factors.solve(ordered, "N" if transposed else "T")[place]
        return x - x.mean(0) * request.deflated[lane]

    return price, inverse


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
