"""Rows that are equal up to an offset to their successors are found, a chunk at a time.

The device pairs up the rows of a chunk, and the host looks up the few that are left among those of
earlier chunks. A hash only proposes a match: both compare every entry.
"""

__lazy_modules__ = ["scipy"]

from scipy import sparse

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from softdp._backend.kernels import materialised, take
from softdp._build.assembly import SciPyMatrix
from softdp._core.arrays import AnyArray, namespace
from softdp._transitions.base import Format
from softdp._transitions.pooled import Pooled
from softdp._transitions.ragged import from_csr
from softdp._transitions.sparse import Sparse

LEAST_ENTRIES = 2**23  # of a table; a smaller one is built before the search has been compiled
LEAST_WIDTH = 8  # mean entries in a row; shorter rows are read faster than they are looked up
LEAST_SHARING = 4  # pairs for each template or pooled row; fewer would not repay the look-ups
MOST_PADDING = 3  # the longest row over the mean one; a pool is padded, also when written out
SLOTS_PER_ROW = 4  # in a chunk's hash table, so that few different rows meet in one slot


class Templates:
    """Collects the rows of a model, and keeps each different one once."""

    def __init__(self) -> None:
        self._numbers: dict[bytes, int] = {}  # a row's moves and probabilities, and its template
        self._pairs: list[tuple[np.ndarray, np.ndarray]] = []  # each chunk's templates and offsets
        self._row = np.dtype([])

    def __len__(self) -> int:
        return len(self._numbers)

    def add(self, successors: Array, probs: Array, matched: tuple[Array, Array]) -> None:
        """Take the next `[..., E]` rows, with what `match` found for them."""
        twin, offset = map(np.asarray, matched)
        own = np.flatnonzero(twin == np.arange(len(twin)))
        rows = _records(*(np.asarray(x).reshape(len(twin), -1)[own] for x in (successors, probs)))
        numbers, self._row = np.empty(len(twin), np.int32), rows.dtype
        numbers[own] = [self._numbers.setdefault(key, len(self._numbers)) for key in _keys(rows)]
        self._pairs.append((numbers[twin], offset))

    def table(self, states: int, actions: int, most_entries: float) -> Format | None:
        """The transitions of the first `states` states, unless they have too many merged entries.

        They are pooled if many pairs agree in both template and offset. Otherwise they are written
        out, because a backup that adds offsets takes up to twice as long as one that reads a table.
        """
        rows = np.frombuffer(bytearray().join(self._numbers), self._row)
        bounds = np.arange(len(rows) + 1) * rows["moves"].shape[1]
        entries = rows["probs"].astype(np.float64).ravel(), rows["moves"].flatten(), bounds
        matrix = sparse.csr_array(entries, shape=(len(rows), states))
        matrix.sum_duplicates()
        matrix.eliminate_zeros()
        matrix = matrix.astype(rows["probs"].dtype)
        template, offset = np.concatenate(self._pairs, 1)[:, : states * actions]
        lengths = np.diff(matrix.indptr)[template]
        if lengths.sum() > most_entries:
            return None

        def written_out(pairs: np.ndarray | slice) -> SciPyMatrix:
            chosen = matrix[template[pairs]]
            chosen.indices += offset[pairs].repeat(lengths[pairs])
            return chosen

        keys = template.astype(np.int64) * states + offset
        _, firsts, index = np.unique(keys, return_index=True, return_inverse=True)
        uneven = lengths.max() > MOST_PADDING * lengths.mean()
        if uneven or len(firsts) * LEAST_SHARING > len(keys):
            return from_csr(written_out(slice(None)), actions)
        pool = from_csr(written_out(firsts), 1, padded=True)
        assert isinstance(pool, Sparse)
        return Pooled(index.astype(np.int32).reshape(states, actions), pool)


def promising(successors: Array, probs: Array, merged: SciPyMatrix, pairs: int) -> bool:
    """Whether templates should pay for this many pairs, given a sample of `[..., E]` rows."""
    rows = merged.shape[0]
    width = merged.nnz / rows
    if width * pairs < LEAST_ENTRIES or width < LEAST_WIDTH:
        return False
    sample = _records(*(np.asarray(x).reshape(rows, -1) for x in (successors, probs)))
    return len(set(_keys(sample))) * LEAST_SHARING <= rows


@jax.jit
def match(successors: Array, probs: Array) -> tuple[Array, Array]:
    """For each of these `[..., E]` rows, an equal one that stands for it, and its own offset."""
    rows = math.prod(probs.shape[:-1])
    successors, probs = successors.reshape(rows, -1), probs.reshape(rows, -1)
    moves, offset = materialised(_shifted(successors, probs))
    weights = np.random.default_rng(0).integers(2**32, size=(2, probs.shape[1]), dtype=np.uint32)
    bits = lax.bitcast_convert_type(probs.astype(np.float32), np.uint32)
    words = moves.astype(np.uint32) * weights[0] + (bits ^ (bits >> 16)) * weights[1]
    slots = SLOTS_PER_ROW * rows + 1
    slot = words.sum(-1, dtype=np.uint32) % slots
    own = jnp.arange(rows, dtype=np.int32)
    twin = materialised(take(jnp.full(slots, rows, np.int32).at[slot].min(own), slot))
    same = ((moves == take(moves, twin)) & (probs == take(probs, twin))).all(-1)
    return jnp.where(same, twin, own), jnp.asarray(offset)


def _shifted(successors: AnyArray, probs: AnyArray) -> tuple[AnyArray, AnyArray]:
    """`[R, E]` successors less their row's offset, which is the lowest one that can be reached."""
    xp, last = namespace(probs), np.iinfo(np.int32).max
    offset = xp.where(probs != 0, successors, last).min(-1)
    return xp.where(probs != 0, successors - offset[:, None], 0), xp.where(offset < last, offset, 0)


def _records(successors: np.ndarray, probs: np.ndarray) -> np.ndarray:
    """One record of moves and probabilities for each of these `[R, E]` rows."""
    shape = probs.shape[1:]
    rows = np.empty(len(probs), [("moves", np.int32, shape), ("probs", probs.dtype, shape)])
    rows["moves"], rows["probs"] = _shifted(successors, probs)[0], probs
    return rows


def _keys(records: np.ndarray) -> list[bytes]:
    return records.view(f"V{records.itemsize}").tolist()
