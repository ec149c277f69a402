"""The host searches a sparse model's graph with SciPy, in time that follows its non-zeros.

A graph is given as the pair s·A + a and the successor of each entry, which is −1 if it is padding.
"""

from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import breadth_first_order, connected_components, depth_first_order

from softdp._core.cache import remembered

MOST_BACKWARD = 0.25  # edges for each state may point against the order in a nearly acyclic graph


class _Edges(NamedTuple):
    """The entries that are not padding, sorted by successor."""

    entries: np.ndarray
    pairs: np.ndarray
    states: np.ndarray
    successors: np.ndarray
    starts: np.ndarray  # [S + 1]: where each successor's edges begin


@remembered
def _edges(shape: np.ndarray, pairs: np.ndarray, successors: np.ndarray) -> _Edges:
    used = np.flatnonzero(successors >= 0).astype(np.int32)
    used = used[np.argsort(successors[used], kind="stable")]
    starts = np.searchsorted(successors[used], np.arange(shape[0] + 1)).astype(np.int32)
    return _Edges(used, pairs[used], pairs[used] // int(shape[1]), successors[used], starts)


def _graph(sources: np.ndarray, targets: np.ndarray, size: int) -> sparse.csr_array:
    return sparse.csr_array((np.ones(len(sources)), (sources, targets)), (size, size))


def ranks(
    pairs: np.ndarray, successors: np.ndarray, usable: np.ndarray, targets: np.ndarray
) -> np.ndarray:
    """`[S, L]` places in a search back from the targets, by `[S, A, L]` usable actions.

    A state that cannot reach a target gets S.
    """
    size, _, lanes = usable.shape
    edges, usable = (
        _edges(usable.shape[:2], pairs, successors),
        np.asarray(usable).reshape(-1, lanes),
    )
    places = np.full((lanes, size + 1), size, np.int32)
    for own, wanted, place in zip(usable.T, np.asarray(targets).T, places, strict=True):
        # One more node leads to every target, and the edges that are not usable lead to it.
        ends = np.append(np.where(own[edges.pairs], edges.states, size), np.flatnonzero(wanted))
        layout = (
            np.ones(len(ends)),
            ends.astype(np.int32),
            np.append(edges.starts, np.int32(len(ends))),
        )
        found = breadth_first_order(sparse.csr_array(layout, (size + 1,) * 2), size, True, False)
        place[found[1:]] = np.arange(len(found) - 1)
    return places[:, :-1].T


@remembered
def end_components(
    pairs: np.ndarray, successors: np.ndarray, usable: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The `[S, A, L]` usable actions that can be repeated for ever, and `[S, L]` labels."""
    size, _, lanes = usable.shape
    edges, internal = _edges(usable.shape[:2], pairs, successors), usable.reshape(-1, lanes).copy()
    labels = np.empty((size, lanes), np.int32)
    for lane, own in enumerate(internal.T):
        kept = np.arange(len(edges.pairs))
        while True:
            kept = kept[own[edges.pairs[kept]]]
            sources, targets = edges.states[kept], edges.successors[kept]
            label = connected_components(_graph(sources, targets, size), connection="strong")[1]
            if not (crossing := label[sources] != label[targets]).any():
                break
            own[edges.pairs[kept[crossing]]] = False
        labels[:, lane] = np.unique(label, return_index=True)[1][label]  # a state of its own
    return internal.reshape(usable.shape), labels


@remembered
def sweep_order(
    shape: np.ndarray, pairs: np.ndarray, successors: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The entries, with successors before their states where that is possible, and their number.

    That number is 0 unless the graph is nearly acyclic.
    """
    edges, size = _edges(shape, pairs, successors), int(shape[0])
    place, order = _postorder(edges.states, edges.successors, size), np.zeros(len(pairs), np.int32)
    backward = place[edges.successors] > place[edges.states]
    order[: len(backward)] = edges.entries[np.lexsort((edges.pairs, place[edges.states]))]
    return order, np.array(len(backward) * (backward.sum() <= MOST_BACKWARD * size), np.int32)


def _postorder(sources: np.ndarray, targets: np.ndarray, size: int) -> np.ndarray:
    """Each state's place in the order in which a depth-first search finishes with them."""
    # A chain of further nodes leads to every state. One root would make SciPy's search quadratic.
    chain, nodes = np.arange(size, 2 * size), 2 * size
    sources = np.concatenate([sources, chain, chain[:-1]])
    targets = np.concatenate([targets, chain - size, chain[1:]])
    entered, parents = depth_first_order(_graph(sources, targets, nodes), size)
    # SciPy gives the order of entry. That of the tree's mirror image is the reverse of ours.
    mirrored = np.empty(nodes, np.int32)
    mirrored[entered] = np.arange(nodes)[::-1]
    tree = _graph(mirrored[parents[entered[1:]]], mirrored[entered[1:]], nodes)
    place = np.empty(nodes, np.int32)
    place[depth_first_order(tree, nodes - 1, True, False)] = np.arange(nodes)[::-1]
    return place[mirrored[:size]]
