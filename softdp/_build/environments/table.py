"""A hash table that numbers rows of words, inside compiled code.

A hash only says where to start looking: a match is always decided on the words themselves.
"""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from softdp._core.records import record, static

ABSENT = -1
SLOTS_PER_ROW = 4  # a batch waits for its longest search, so the table is kept nearly empty
MIXERS = 0x85EBCA6B, 0xC2B2AE35  # odd multipliers under which every bit affects every other
GOLDEN = 0x9E3779B9  # spreads the positions of the words over all 32 bits


def fingerprint(words: Any) -> Any:
    """A 32-bit hash of the last axis, the same in NumPy and JAX."""
    x = words + np.arange(1, words.shape[-1] + 1, dtype=np.uint32) * np.uint32(GOLDEN)
    for mixer in MIXERS:
        x = (x ^ (x >> 16)) * np.uint32(mixer)
    return (x ^ (x >> 16)).sum(-1, dtype=np.uint32)


@record
class Table:
    """Rows in the order of their arrival. Two rows match if their first `width` words do.

    Attributes:
        rows: `[capacity, W]`, of which the first `count` are in use.
        slots: row numbers, or `ABSENT`. A search starts in one of the first `homes` slots and
            moves right. There are enough others that it never runs off the end.
    """

    rows: Any
    slots: Any
    count: Any
    width: int = static()
    homes: int = static()

    @staticmethod
    def holding(rows: np.ndarray, width: int, capacity: int) -> "Table":
        """A table on the host with these distinct rows, and room for `capacity` in all."""
        homes = 1 << (SLOTS_PER_ROW * capacity - 1).bit_length()
        start = (fingerprint(rows[:, :width]) % np.uint32(homes)).astype(np.int64)
        order, rank = np.argsort(start), np.arange(len(rows))
        slots = np.full(homes + capacity, ABSENT, np.int32)
        slots[np.maximum.accumulate(start[order] - rank) + rank] = order
        padded = np.zeros((capacity, rows.shape[1]), np.uint32)
        padded[: len(rows)] = rows
        return Table(padded, slots, np.int32(len(rows)), width, homes)

    def find(self, rows: Array) -> Array:
        """The `[N]` numbers of `[N, W]` rows, or `ABSENT`."""
        return self._search(rows)[1]

    def insert(self, rows: Array, wanted: Array) -> tuple["Table", Array]:
        """Add those `wanted` rows that are new. Gives their numbers, and `ABSENT` for the rest."""
        lanes = jnp.arange(len(rows), dtype=jnp.int32)

        def attempt(carry: tuple[Table, Array, Array]) -> tuple[Table, Array, Array]:
            table = carry[0]
            slot, number = table._search(rows)
            new = wanted & (number == ABSENT)
            # Of the rows that want one slot, the first gets it, and the others search again.
            rivals = new[None, :] & (slot[:, None] == slot[None, :]) & (lanes < lanes[:, None])
            won = new & ~rivals.any(1)
            fresh = table.count + jnp.cumsum(won, dtype=jnp.int32) - 1
            table = Table(
                table.rows.at[jnp.where(won, fresh, len(table.rows))].set(rows, mode="drop"),
                table.slots.at[jnp.where(won, slot, len(table.slots))].set(fresh, mode="drop"),
                fresh[-1] + 1,
                table.width,
                table.homes,
            )
            return table, jnp.where(won, fresh, number), (new & ~won).any()

        table, number, _ = lax.while_loop(lambda c: c[2], attempt, (self, lanes, jnp.array(True)))
        return table, jnp.where(wanted, number, ABSENT)

    def _search(self, rows: Array) -> tuple[Array, Array]:
        """The slot that holds each row or else is free for it, and that slot's content."""
        words = rows[:, : self.width]

        def probe(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            number = self.slots.at[carry[0]].get(mode="clip")
            held = self.rows.at[number, : self.width].get(mode="clip")
            taken = (number != ABSENT) & (held != words).any(1)
            return carry[0] + taken, number, taken.any()

        start = (fingerprint(words) & np.uint32(self.homes - 1)).astype(jnp.int32)
        return lax.while_loop(lambda c: c[2], probe, (start, start, jnp.array(True)))[:2]
