"""The host's side of the sparse direct solver: NumPy and SciPy only."""

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import reverse_cuthill_mckee
from scipy.sparse.linalg import splu

from softdp._formats.base import Kernel
from softdp._solvers.direct import Request

MOST_FILL = 2e8  # entries in the envelope; the factors themselves are several times smaller


def solve(kernel: Kernel, request: Request, transposed: bool) -> tuple[np.ndarray, np.ndarray]:
    """Factorise the lanes whose estimated price is within their allowance."""
    assert kernel.entries is not None
    states, actions, _ = request.weights.shape
    pairs, successors, probs = kernel.entries()
    diagonal = np.arange(states, dtype=np.int32)
    x, prices = np.full_like(request.rhs, np.nan), np.zeros_like(request.allowance)
    declined = 0.0
    for lane in np.flatnonzero(request.wanted):
        if declined > request.allowance[lane]:  # lanes of one model fill in much alike
            prices[lane] = declined
            continue
        weights = probs * request.weights[..., lane].ravel()[pairs]
        used = np.flatnonzero(weights > 1e-18)
        rows, columns = pairs[used] // actions, successors[used]
        prices[lane] = _price(rows, columns, states, request.allowance[lane])
        if prices[lane] > request.allowance[lane]:
            declined = prices[lane]
            continue
        # A diagonal raised a little keeps the matrix regular; the caller refines the answer.
        raised = 1e-10 if request.even[lane] else 2 * float(np.finfo(probs.dtype).eps)
        entries = np.append(-weights[used], np.full(states, 1 + raised))
        places = np.append(rows, diagonal), np.append(columns, diagonal)
        matrix = sparse.csr_array((entries, places), shape=(states, states))
        try:
            factors = splu(matrix.T, relax=1, panel_size=1)  # short rows sort faster than hubs
        except (RuntimeError, MemoryError):
            prices[lane] = np.inf
            continue
        answer = factors.solve(request.rhs[:, lane].astype(float), "N" if transposed else "T")
        x[:, lane] = answer - answer.mean() * request.even[lane]
    return x, prices


def _price(rows: np.ndarray, columns: np.ndarray, states: int, allowance: float) -> float:
    """Estimate the nanoseconds of a factorisation from the matrix's envelope.

    Hubs, such as a state that every other can reset to, are eliminated last and add little.
    """
    entries = len(rows)
    degree = np.bincount(rows, minlength=states) + np.bincount(columns, minlength=states)
    hub = degree > 16 * entries / states + 16
    local = ~(hub[rows] | hub[columns])
    rows, columns = rows[local], columns[local]

    def envelope(i: np.ndarray, j: np.ndarray) -> float:
        widths = np.zeros(states, i.dtype)
        np.maximum.at(widths, np.maximum(i, j), np.abs(i - j))
        wide = widths + float(hub.sum())
        if wide.sum() > MOST_FILL:
            return np.inf
        return 1.5e5 + 30 * entries + 12 * wide.sum() + 0.03 * np.square(wide).sum()

    price = envelope(rows, columns)
    if price <= allowance:
        return price
    graph = sparse.csr_array((np.ones(len(rows), bool), (rows, columns)), shape=(states, states))
    place = np.argsort(reverse_cuthill_mckee(graph))
    return min(price, envelope(place[rows], place[columns]))
