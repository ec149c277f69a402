"""The breadth-first search over states, which runs in one compiled loop.

The table of states is also the queue: pair s·A + a is tried once state s has arrived. Staying
on the device makes a level of the search cost microseconds, which a deep graph needs.
"""

import functools
from typing import NamedTuple, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from softdp._build.environments.diagnosis import changing_fields
from softdp._build.environments.dynamics import Dynamics
from softdp._build.environments.table import ABSENT, Table
from softdp._build.environments.words import WORD_BYTES
from softdp._core.memory import TooLargeError, require_memory

LANES = 16  # pairs in a batch: a corridor wastes most of them, and a wide graph gains little more
LOG = 2**16  # outcomes between two returns to the host
SEEDS = 2**8  # rows that the host can add in one call
FIRST_ROWS, FIRST_WORDS = 2**18, 2**23  # the first table is within both; a new size recompiles
GROWTH = 8
COPIES = 4  # of the rows at once: on the device, on the host, and as a result
MOST_PAIRS = 2**30  # pairs are numbered in 32 bits


class Tried(NamedTuple):
    """One outcome of each of some pairs. An ending has the successor `ABSENT`."""

    successor: np.ndarray
    reward: np.ndarray
    certain: np.ndarray


class Explorer:
    """Numbers the states that can be reached from those it is given.

    Attributes:
        table: the states found so far.
        tried: how many pairs have been tried.
    """

    def __init__(self, dynamics: Dynamics, actions: int, max_states: int, key: Array) -> None:
        self.dynamics, self.actions, self.max_states, self.tried = dynamics, actions, max_states, 0
        width = dynamics.encoding.width
        self._key, self._no_seeds = key, jax.device_put(np.zeros((SEEDS, width), np.uint32))
        self._program = jax.jit(functools.partial(_search, dynamics, actions), donate_argnums=0)
        rows = max(min(FIRST_ROWS, FIRST_WORDS // width, MOST_PAIRS // actions), 1)
        self._allocate(np.zeros((0, width), np.uint32), rows)

    def rows(self) -> np.ndarray:
        """The states found so far, on the host."""
        return np.asarray(self.table.rows)[: int(self.table.count)].copy()

    def add(self, rows: np.ndarray) -> np.ndarray:
        """The numbers of these states, which join the queue if they are new."""
        numbers = np.zeros(0, np.int32)
        while len(part := rows[len(numbers) :][:SEEDS]):
            seeds = jax.device_put(np.resize(part, self._no_seeds.shape))
            numbers = np.concatenate([numbers, self._run(seeds, len(part)).successor])
        return numbers

    def expand(self) -> list[Tried]:
        """Try every pair in the queue once, and those of the states that this finds."""
        parts = []
        while self.tried < int(self.table.count) * self.actions:
            parts.append(self._run(self._no_seeds, 0))
            self.tried += len(parts[-1].reward)
        return parts

    def _run(self, seeds: Array, seeded: int) -> Tried:
        self.table, log, used = self._program(
            self.table, self._key, np.int32(self.tried), seeds, np.int32(seeded)
        )
        if (count := int(self.table.count)) > self.max_states:
            self._refuse(f"more than max_states = {self.max_states:,} states", "raise max_states")
        if count > self._capacity:
            self._allocate(self.rows(), GROWTH * count)
        return Tried(*(np.asarray(x)[: int(used)].copy() for x in log))

    def _allocate(self, rows: np.ndarray, capacity: int) -> None:
        self._capacity = min(capacity, self.max_states, MOST_PAIRS // self.actions)
        if self._capacity < max(len(rows), 1):
            self._refuse(f"more than {MOST_PAIRS:,} pairs of a state and an action", "shrink it")
        try:
            needed = COPIES * WORD_BYTES * self._capacity * rows.shape[1]
            require_memory(needed, f"a table of {self._capacity:,}", "")
        except TooLargeError as error:
            self._refuse(f"at least {len(rows):,} states, and {error}"[:-2], "lower max_states")
        width = self.dynamics.encoding.identity.width
        self.table = jax.device_put(Table.holding(rows, width, self._capacity + LANES))

    def _refuse(self, size: str, remedy: str) -> NoReturn:
        rows = self.rows() if hasattr(self, "table") else ()
        raise TooLargeError(
            f"the environment has {size}. {changing_fields(self.dynamics, rows)}Leave a clock, a "
            "counter or a key out with identify, and round a continuous field in step. If the "
            f"environment really is this large, {remedy}."
        ) from None


def _search(
    dynamics: Dynamics,
    actions: int,
    table: Table,
    key: Array,
    first: Array,
    seeds: Array,
    seeded: Array,
) -> tuple[Table, tuple[Array, ...], Array]:
    """Add `seeded` rows, or if there are none, try pairs from `first` on. Logs what came of it."""
    lanes, seeding = jnp.arange(LANES, dtype=jnp.int32), seeded > 0

    def waiting(table: Table, used: Array) -> Array:
        return jnp.where(seeding, seeded, table.count * actions - first) - used

    def unfinished(carry: tuple) -> Array:
        table, _, used = carry
        room = (used <= LOG - LANES) & (table.count <= len(table.rows) - LANES)
        return room & (waiting(table, used) > 0)

    def batch(carry: tuple) -> tuple:
        table, log, used = carry
        active = jnp.minimum(waiting(table, used), LANES)
        place = used + jnp.minimum(lanes, active - 1)  # so `step` only ever sees real states
        state, action = lax.div(first + place, jnp.int32(actions)), (first + place) % actions
        rows = jnp.where(
            seeding, seeds.at[place].get(mode="clip"), table.rows.at[state].get(mode="clip")
        )
        keys = jax.random.split(jax.random.fold_in(key, first + used), LANES)
        after, reward, done = jax.vmap(dynamics.step)(keys, rows, action)
        certain = jax.vmap(dynamics.step_is_certain)(keys, rows, action)
        wanted = (lanes < active) & (seeding | ~done)
        # Everything that reads the table must be over before it is written, or XLA copies it.
        after, wanted, reward, certain, active = _settled(
            used >= 0, (jnp.where(seeding, rows, after), wanted, reward, certain, active)
        )
        table, successor = table.insert(after, wanted)
        log = tuple(
            lax.dynamic_update_slice_in_dim(old, new, used, 0)
            for old, new in zip(log, (successor, reward, certain), strict=True)
        )
        return table, log, used + active

    log = jnp.full(LOG, ABSENT, jnp.int32), jnp.zeros(LOG, float), jnp.zeros(LOG, bool)
    return lax.while_loop(unfinished, batch, (table, log, jnp.int32(0)))


def _settled(always: Array, values: tuple) -> tuple:
    """The same values, through a branch that XLA cannot move their computation across."""
    return lax.cond(always, lambda: values, lambda: jax.tree.map(jnp.zeros_like, values))
