"""Sparse transitions with uneven rows: a short padded table, and the overflow listed apart."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from softdp._arrays import Array, namespace, record, take, widen
from softdp._batch import broadcast_map
from softdp._formats.base import Format, Rows, roundings
from softdp._formats.sparse import Sparse, weighted_rows

PIECE = 8  # entries in one piece of the overflow


@record
class Ragged(Format):
    """`head` holds the first entries of every row. The converters build this from valid rows."""

    head: Sparse
    pairs: Array  # [..., M]: the row s·A + a that each piece of the overflow belongs to
    next_states: Array  # [..., M, PIECE]
    probs: Array  # [..., M, PIECE]

    def batch_shape(self, states: int, actions: int) -> tuple[int, ...]:
        return self.head.batch_shape(states, actions)

    def floats(self) -> list[Array]:
        return [self.probs]

    def _row_sums(self, head: Array, pieces: Array) -> Array:
        """Add up `[..., S, A, K]` and `[..., M, PIECE]` entries by row."""
        head, pieces = np.einsum("...k->...", head), pieces.sum(-1)
        flat = head.reshape(*head.shape[:-2], -1)
        pairs = np.broadcast_to(self.pairs, pieces.shape)
        np.add.at(flat, (*np.indices(pairs.shape, sparse=True)[:-1], pairs), pieces)
        return flat.reshape(head.shape)

    def normalised(self, states: int, actions: int, dtype: np.dtype) -> tuple[Format, Rows]:
        if any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(self)):
            rank = self.pairs.ndim - 1
            ones = jnp.ones((1,) * rank + (states, 1), dtype)
            table, terms = self, np.asarray(states)
            mass = broadcast_map(Ragged.expected, rank, self, ones)[..., 0]
        else:
            table = jax.tree.map(np.asarray, self)
            head, pieces = widen(table.head.probs, dtype), widen(table.probs, dtype)
            mass = table._row_sums(head, pieces)
            used = table._row_sums((head > 0).astype(np.int32), (pieces > 0).astype(np.int32))
            terms = used.max((-2, -1))
        factor = 1 / namespace(mass).where(mass > 0, mass, 1)
        return table.scaled(factor), Rows(mass, terms, roundings(terms), [])

    def scaled(self, factor: Array | None) -> Any:
        if factor is None:
            return self
        flat = factor.reshape(*factor.shape[:-2], -1)
        pieces = namespace(flat, self.pairs).take_along_axis(flat, self.pairs, -1)[..., None]
        return Ragged(self.head.scaled(factor), self.pairs, self.next_states, self.probs * pieces)

    def expected(self, value: Array) -> Array:
        rows = self.head.expected(value)
        overflow = weighted_rows(self.next_states, self.probs, value)
        flat = rows.reshape(-1, rows.shape[-1]).at[self.pairs]
        return flat.add(overflow, mode="promise_in_bounds", wrap_negative_indices=False).reshape(
            rows.shape
        )

    def cost(self, lanes: int) -> float:
        return self.head.cost(lanes) * (1 + 2 * self.probs.size / self.head.probs.size)

    def bandwidth(self) -> Array:
        return self.head.bandwidth()

    def sample(self, key: Array, state: Array, action: Array) -> Array:
        own = self.pairs == state * self.head.probs.shape[1] + action
        successors = jnp.append(self.head.next_states[state, action], self.next_states)
        probs = jnp.append(self.head.probs[state, action], jnp.where(own[:, None], self.probs, 0))
        return jax.random.choice(key, successors, p=probs)

    @property
    def pick(self) -> Callable[[Array], Format]:
        def rows_of(action: Array) -> Format:
            states, actions = jnp.divmod(self.pairs, self.head.probs.shape[1])
            probs = jnp.where((take(action, states) == actions)[:, None], self.probs, 0)
            head: Any = self.head.pick(action)
            return Ragged(head, states, self.next_states, probs)

        return rows_of

    @property
    def entries(self) -> Callable[[], tuple[Array, Array, Array]]:
        def flat() -> tuple[Array, Array, Array]:
            join = namespace(self.probs).append
            pairs, successors, probs = self.head.entries()
            return (
                join(pairs, self.pairs.repeat(PIECE)),
                join(successors, self.next_states),
                join(probs, self.probs),
            )

        return flat


def from_csr(matrix: Any, actions: int) -> Format:
    """The cheapest table for a valid SciPy CSR matrix with one row per state and action."""
    lengths = np.diff(matrix.indptr)
    rows, longest = len(lengths), max(int(lengths.max()), 1)
    longer = rows - np.cumsum(np.bincount(lengths, minlength=longest + 1))  # than each width
    spilled = np.cumsum(longer[::-1])[::-1] + longer * PIECE // 2
    widths = np.arange(1, longest + 1)
    width = int(widths[np.argmin(rows * widths + 3 * spilled[1:])])
    if rows * longest <= max(1.5 * rows * width, 2**14):
        width = longest

    def table(starts: np.ndarray, ends: np.ndarray, columns: int) -> tuple[Array, Array]:
        index = starts[:, None] + np.arange(columns, dtype=starts.dtype)
        index[index >= ends[:, None]] = matrix.nnz
        return successors[index], probs[index]

    successors = np.append(matrix.indices, 0).astype(np.int32)
    probs = np.append(matrix.data, matrix.dtype.type(0))
    starts, ends = matrix.indptr[:-1], matrix.indptr[1:]
    head = Sparse(*(x.reshape(-1, actions, width) for x in table(starts, ends, width)))
    if width == longest:
        return head
    pieces = -(-np.maximum(lengths - width, 0) // PIECE)
    pairs = np.repeat(np.arange(rows, dtype=np.int32), pieces)
    place = np.arange(len(pairs)) - (np.cumsum(pieces) - pieces)[pairs]
    return Ragged(head, pairs, *table(starts[pairs] + width + place * PIECE, ends[pairs], PIECE))
