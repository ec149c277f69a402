"""Sparse transitions with uneven rows are a short padded table, with the overflow listed apart."""

__lazy_modules__ = ["scipy"]

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy import sparse

from softdp._backend.kernels import scatter_add, take
from softdp._backend.profile import CPU, profile
from softdp._core.arrays import AnyArray, Shape, as_array, namespace, where, widen, zeroed
from softdp._core.memory import host_limit, require_memory
from softdp._core.records import record
from softdp._transitions.base import Entries, Format
from softdp._transitions.rows import Fault, Rows, roundings, row_sums, underflows
from softdp._transitions.sparse import Sparse, weighted_rows

PIECE = 8  # entries in one piece of the overflow; saved models depend on it
OVERFLOW_COST = 3  # an entry in the overflow is scattered, and costs as much as these in the head
HARMLESS_PADDING = 1.5  # a table is padded whole if that makes it at most this much larger,
SMALL_TABLE = 2**14  # or if it then has at most this many entries
BUILD_BYTES = 24  # for each entry, while a table is built


@record
class Ragged(Format):
    """`head` holds the first entries of every row. The converters build this."""

    head: Sparse
    pairs: AnyArray  # [..., M]: the row s·A + a that each piece of the overflow belongs to
    next_states: AnyArray  # [..., M, PIECE]
    probs: AnyArray  # [..., M, PIECE]

    def batch_shape(self, states: int, actions: int) -> Shape:
        return self.head.batch_shape(states, actions)

    def floats(self) -> list[AnyArray]:
        return [self.probs]

    def _by_row(self, head: AnyArray, pieces: AnyArray) -> AnyArray:
        """Add up `[..., S, A, K]` and `[..., M, PIECE]` entries by row."""
        head, pieces = row_sums(head, head.dtype), row_sums(pieces, head.dtype)
        flat = head.reshape(*head.shape[:-2], -1)
        index = (*np.indices(pieces.shape, sparse=True)[:-1], self.pairs)
        if isinstance(flat, np.ndarray) and namespace(pieces, self.pairs) is np:
            np.add.at(flat, index, pieces)
        else:
            flat = jnp.asarray(flat).at[index].add(pieces)
        return flat.reshape(head.shape)

    def normalised(self, states: int, actions: int, dtype: np.dtype) -> tuple[Format, Rows]:
        given = jax.tree.map(lambda x: as_array("transitions", x), self)
        probs = [widen(x, dtype) for x in (given.head.probs, given.probs)]
        bad = [~((x >= 0) & (x < np.inf)) for x in probs]
        broken = given._by_row(*(x.astype(np.int32) for x in bad)) > 0
        head, pieces = map(zeroed, probs, bad)
        mass = given._by_row(head, pieces)
        terms = given._by_row(*((x > 0).astype(np.int32) for x in (head, pieces))).max((-2, -1))
        table = Ragged(Sparse(given.head.next_states, head), given.pairs, given.next_states, pieces)
        fault = Fault("transitions", broken[..., None], mass, "has a negative or non-finite entry")
        lost = underflows(given.head.probs, dtype, 3) | underflows(given.probs, dtype, 2)
        rows = Rows(mass, terms, roundings(terms, head.dtype == dtype), [fault], lost)
        return table.scaled(1 / where(mass > 0, mass, 1)), rows

    def tabulated(self) -> Format:
        if self.pairs.ndim > 1:
            return super().tabulated()
        states, actions, _ = self.head.probs.shape
        pairs, successors, probs = jax.tree.map(np.asarray, self).entries()
        matrix = sparse.csr_array((probs, (pairs, successors)), (states * actions, states))
        matrix.eliminate_zeros()
        return from_csr(matrix, actions, padded=True)

    def scaled(self, factor: AnyArray | None) -> "Ragged":
        if factor is None:
            return self
        flat = factor.reshape(*factor.shape[:-2], -1)
        pieces = namespace(flat, self.pairs).take_along_axis(flat, self.pairs, -1)[..., None]
        return Ragged(self.head.scaled(factor), self.pairs, self.next_states, self.probs * pieces)

    def expected_next_value(self, value: Array) -> Array:
        return self._plus_overflow(self.head.expected_next_value(value), value, None)

    def expected_change(self, value: Array) -> Array:
        own = take(value, self.pairs // self.head.probs.shape[1])
        return self._plus_overflow(self.head.expected_change(value), value, own)

    def _plus_overflow(self, rows: Array, value: Array, base: Array | None) -> Array:
        overflow = weighted_rows(self.next_states, self.probs, value, base)
        flat = scatter_add(rows.reshape(-1, rows.shape[-1]), self.pairs, overflow)
        return flat.reshape(rows.shape)

    def cost(self, lanes: int) -> float:
        return self.head.cost(lanes) * (
            1 + profile().costs.scatter * self.probs.size / self.head.probs.size
        )

    def bandwidth(self) -> Array:
        return self.head.bandwidth()

    def sample(self, key: Array, state: Array, action: Array) -> Array:
        own = self.pairs == state * self.head.probs.shape[1] + action
        successors = jnp.append(self.head.next_states[state, action], self.next_states)
        probs = jnp.append(self.head.probs[state, action], jnp.where(own[:, None], self.probs, 0))
        return jax.random.choice(key, successors, p=probs)

    @property
    def chosen_rows(self) -> Callable[[Array], Format]:
        def rows_of(action: Array) -> Format:
            states, actions = jnp.divmod(self.pairs, self.head.probs.shape[1])
            probs = jnp.where((take(action, states) == actions)[:, None], self.probs, 0)
            return Ragged(self.head.chosen_rows(action), states, self.next_states, probs)

        return rows_of

    @property
    def entries(self) -> Callable[[], Entries]:
        def flat() -> Entries:
            join = namespace(self.probs).append
            pairs, successors, probs = self.head.entries()
            return (
                join(pairs, self.pairs.repeat(PIECE)),
                join(successors, self.next_states),
                join(probs, self.probs),
            )

        return flat


def from_csr(matrix: Any, actions: int, padded: bool = False) -> Format:
    """The cheapest table, or a `padded` one, for a SciPy CSR matrix whose rows are s·A + a."""
    lengths = np.diff(matrix.indptr)
    rows, longest = len(lengths), max(int(lengths.max()), 1)
    longer = rows - np.cumsum(np.bincount(lengths, minlength=longest + 1))  # than each width
    spilled = np.cumsum(longer[::-1])[::-1] + longer * PIECE // 2
    widths = np.arange(1, longest + 1)
    width = int(widths[np.argmin(rows * widths + OVERFLOW_COST * spilled[1:])])
    if padded or rows * longest <= max(HARMLESS_PADDING * rows * width, SMALL_TABLE):
        width = longest
    require_memory(
        rows * width * BUILD_BYTES,
        f"a table of {rows:,} rows of {width:,}",
        "Try from_events.",
        host_limit,
    )

    def table(starts: np.ndarray, ends: np.ndarray, columns: int) -> tuple[np.ndarray, np.ndarray]:
        successors = np.empty((len(starts), columns), np.int32)
        probs = np.empty(successors.shape, matrix.dtype)
        step = CPU.scratch_entries // columns + 1  # so that the temporaries stay in the cache
        for part in (slice(i, i + step) for i in range(0, len(starts), step)):
            index = starts[part, None] + np.arange(columns)
            used = index < ends[part, None]
            successors[part] = np.where(used, indices.take(index, mode="clip"), 0)
            probs[part] = np.where(used, data.take(index, mode="clip"), 0)
        return successors, probs

    indices, data = (x if x.size else np.zeros(1, x.dtype) for x in (matrix.indices, matrix.data))
    starts, ends = matrix.indptr[:-1], matrix.indptr[1:]
    head = Sparse(*(x.reshape(-1, actions, width) for x in table(starts, ends, width)))
    if width == longest:
        return head
    pieces = -(-np.maximum(lengths - width, 0) // PIECE)
    pairs = np.repeat(np.arange(rows, dtype=np.int32), pieces)
    place = np.arange(len(pairs)) - (np.cumsum(pieces) - pieces)[pairs]
    return Ragged(head, pairs, *table(starts[pairs] + width + place * PIECE, ends[pairs], PIECE))
