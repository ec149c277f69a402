"""The host orders a sparse elimination once, for every policy of a model.

Chains, trees and acyclic graphs can be eliminated with little fill-in, and so can any of them with
a few hubs. Each round removes states that are not neighbours, and that have fewer pairs of a
predecessor and a successor than their neighbours do (Markowitz's rule).
"""

from typing import NamedTuple

import numpy as np

from softdp._core.arrays import AnyArray
from softdp._core.cache import remembered

STEPS_PER_STATE = 48  # with more, an iterative or a supernodal solver is quicker
FILL_PER_STATE = 16  # off-diagonal entries of the factors, which those steps can hardly exceed


class Ordering(NamedTuple):
    """An elimination, as steps on one array x of S pivots, S right-hand sides and other entries.

    A step (d, a, b, p) means x[d] −= x[a] x[b] / x[p]. After the last one, the solution is the
    right-hand sides over the pivots.
    """

    slots: AnyArray  # [N]: the place in x of each entry of the kernel
    steps: AnyArray  # [S · STEPS_PER_STATE, 4]
    length: AnyArray  # the steps in use, or −1 if they would be too many


@remembered
def order(size: np.ndarray, rows: np.ndarray, columns: np.ndarray) -> Ordering:
    """The elimination of this many states, for entries at these places, which may repeat."""
    states, rows, columns = int(size), rows.astype(np.int64), columns.astype(np.int64)
    graph = _Graph(states)
    slots, room = graph.link(rows, columns), np.zeros((states * STEPS_PER_STATE, 4), np.int32)
    forward, backward, count = [room[:0]], [], 0
    while len(graph.keys):
        chosen, costs = graph.independent()
        count += costs[chosen].sum()
        # Later rounds are seldom cheaper, so most hopeless graphs show at once.
        expected = count + (np.count_nonzero(costs) - chosen.sum()) * costs[chosen].mean()
        if expected > len(room):
            break
        down, up = graph.eliminate(chosen)
        forward.append(down)
        backward.append(up)
    if len(graph.keys) or graph.size > (2 + FILL_PER_STATE) * states:
        return Ordering(np.zeros(len(slots), np.int32), room, np.array(-1, np.int32))
    room[:count] = np.concatenate(forward + backward[::-1])
    return Ordering(slots.astype(np.int32), room, np.array(count, np.int32))


class _Graph:
    """The off-diagonal entries that are still to be eliminated, sorted by row and then column."""

    def __init__(self, states: int) -> None:
        self.states, self.size = states, 2 * states
        self.keys = self.slots = np.zeros(0, np.int64)
        self.random = np.random.default_rng(0)

    def link(self, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
        """The slots of these entries. Those that are new get one."""
        apart, known = rows != columns, len(self.keys)
        keys = np.append(self.keys, (rows * self.states + columns)[apart])
        self.keys, places = np.unique(keys, return_inverse=True)
        slots = np.full(len(self.keys), -1)
        slots[places[:known]] = self.slots
        slots[slots < 0] = np.arange(self.size, self.size + len(slots) - known)
        self.slots, self.size = slots, self.size + len(slots) - known
        found = rows.copy()
        found[apart] = slots[places[known:]]
        return found

    def independent(self) -> tuple[np.ndarray, np.ndarray]:
        """The `[S]` states to eliminate next, and the steps that each state would take."""
        rows, columns = np.divmod(self.keys, self.states)
        outs, ins = (np.bincount(x, minlength=self.states) for x in (rows, columns))
        costs = ins * outs + ins + outs
        # Similar costs count as equal, so that chance picks many states along a chain.
        rank = np.frexp(ins * outs)[1] + self.random.random(self.states)
        chosen = costs > 0
        chosen[np.where(rank[rows] > rank[columns], rows, columns)] = False
        return chosen, costs

    def eliminate(self, chosen: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Remove these states, and give the steps that do so and those that substitute back."""
        edges = np.stack([*np.divmod(self.keys, self.states), self.slots])
        enters, leaves = chosen[edges[1]], chosen[edges[0]]
        (source, pivot, lower), (owner, target, upper) = edges[:, enters], edges[:, leaves]
        self.keys, self.slots = self.keys[~(enters | leaves)], self.slots[~(enters | leaves)]
        first = np.searchsorted(owner, pivot)
        counts = np.searchsorted(owner, pivot, "right") - first
        i = np.repeat(np.arange(len(pivot)), counts)
        j = np.arange(len(i)) + (first + counts - np.cumsum(counts))[i]
        fill = self.link(source[i], target[j]), lower[i], upper[j], pivot[i]
        sides = self.states + source, lower, self.states + pivot, pivot
        back = self.states + owner, upper, self.states + target, target
        return np.concatenate([np.stack(fill, 1), np.stack(sides, 1)]), np.stack(back, 1)
