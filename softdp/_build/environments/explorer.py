"""The breadth-first search over an environment's states, in compiled batches of one size.

The list of states is also the queue: pair s·A + a is tried once state s has arrived.
"""

import functools
import itertools
from collections.abc import Iterator
from typing import NamedTuple, NoReturn

import jax
import numpy as np
from jax import Array

from softdp._build.environments.descent import LANES, descend
from softdp._build.environments.diagnosis import changing_fields
from softdp._build.environments.dynamics import Dynamics, Outcomes
from softdp._build.environments.table import ABSENT, Table
from softdp._build.environments.words import WORD_BYTES
from softdp._core.memory import host_limit, TooLargeError, require_memory

MOST_LANES, MOST_WORDS = 2**10, 2**17  # a batch is within both, which keeps it in the cache
PATIENCE = 2000  # levels of few states cost about as much as compiling `descend`
DESCENT_WORDS = 2**20  # the least room that it is given; a new size recompiles it
GROWTH = 4
COPIES = 3  # of the states at once: in order, by identity, and in the result
MOST_PAIRS = 2**30  # pairs are numbered in 32 bits


class Tried(NamedTuple):
    """One outcome of each of some pairs. An ending has the successor `ABSENT`."""

    successor: np.ndarray
    reward: np.ndarray
    certain: np.ndarray


class Explorer:
    """Numbers an environment's states in the order that they turn up.

    Attributes:
        size: of a batch.
        tried: how many pairs have left the queue.
    """

    def __init__(self, dynamics: Dynamics, actions: int, max_states: int, key: Array) -> None:
        self.dynamics, self.actions, self.tried = dynamics, actions, 0
        width, self._width = dynamics.encoding.width, dynamics.encoding.identity.width
        self.size = max(min(MOST_LANES, MOST_WORDS // width), 1)
        self._max_states, self._key, self._calls = max_states, key, itertools.count()
        self._numbers: dict[bytes, int] = {}
        self._rows = np.zeros((0, width), np.uint32)
        self._starts = jax.jit(functools.partial(dynamics.starts, self.size))
        self._steps = jax.jit(dynamics.steps)
        self._descend = jax.jit(functools.partial(descend, dynamics, actions), donate_argnums=0)

    @property
    def rows(self) -> np.ndarray:
        """The states found so far."""
        return self._rows[: len(self._numbers)]

    def stream(self) -> np.uint32:
        """A number that gives a batch random draws of its own."""
        return np.uint32(next(self._calls))

    def starts(self) -> tuple[np.ndarray, bool]:
        """One batch of first states, and whether `reset` is certain."""
        rows, certain = self._starts(self._key, self.stream())
        return np.asarray(rows), bool(certain)

    def steps(self, rows: np.ndarray, actions: np.ndarray, stream: np.uint32) -> Outcomes:
        """One step from each of at most `size` states."""
        lanes = np.minimum(np.arange(self.size), len(rows) - 1)
        inputs = rows.take(lanes, 0), actions[lanes].astype(np.int32)
        return Outcomes(
            *(np.asarray(x)[: len(rows)] for x in self._steps(self._key, stream, *inputs))
        )

    def draw(self, pairs: np.ndarray) -> Iterator[tuple[np.ndarray, Outcomes]]:
        """The successors and outcomes of these pairs, by batches. New states join the queue."""
        for start in range(0, len(pairs), self.size):
            states, actions = np.divmod(pairs[start:][: self.size], self.actions)
            outcomes = self.steps(self._rows.take(states, 0), actions, self.stream())
            successors, going = np.full(len(states), ABSENT), ~outcomes.done
            successors[going] = self.number(outcomes.row.compress(going, 0))
            yield successors, outcomes

    def number(self, rows: np.ndarray) -> np.ndarray:
        """The numbers of these states, which join the queue if they are new."""
        numbers, known = self._numbers, len(self._numbers)
        words = np.ascontiguousarray(rows[:, : self._width])
        names = words.view(f"V{WORD_BYTES * self._width}").ravel().tolist()
        found = np.array([numbers.setdefault(name, len(numbers)) for name in names], np.int64)
        if len(numbers) > known:
            highest = np.maximum.accumulate(np.append(known - 1, found))
            self._keep(known, rows[found > highest[:-1]])
        return found

    def expand(self) -> list[Tried]:
        """Try every pair in the queue once, and those of the states that this finds."""
        parts, narrow = list[Tried](), 0
        while (waiting := len(self._numbers) * self.actions - self.tried) > 0:
            narrow += waiting < self.size / 4
            if narrow > PATIENCE:
                parts.extend(self._go_deep())
                narrow = 0
                continue
            pairs = self.tried + np.arange(min(waiting, self.size))
            parts.extend(Tried(to, x.reward, x.certain) for to, x in self.draw(pairs))
            self.tried += len(pairs)
        return parts

    def _go_deep(self) -> Iterator[Tried]:
        """Search on the device until the queue is empty or its table is full."""
        known, width = self.rows.shape
        room = max(GROWTH * known, DESCENT_WORDS // width)
        room = min(room, self._max_states, MOST_PAIRS // self.actions)
        self._require_room(room)
        table, count = jax.device_put(Table.holding(self.rows, self._width, room + LANES)), known
        while count <= room and self.tried < count * self.actions:
            table, log, used = self._descend(table, self._key, self.stream(), np.int32(self.tried))
            count, self.tried = int(table.count), self.tried + int(used)
            yield Tried(*(np.asarray(x)[: int(used)] for x in log))
        self.number(np.asarray(table.rows)[known:count])

    def _keep(self, known: int, rows: np.ndarray) -> None:
        count = known + len(rows)
        if count > len(self._rows):
            room = max(min(2 * count, self._max_states + self.size), count)
            self._require_room(room)
            old, self._rows = self._rows[:known], np.zeros((room, rows.shape[1]), np.uint32)
            self._rows[:known] = old
        self._rows[known:count] = rows
        if count > self._max_states:
            self._refuse(f"more than max_states = {self._max_states:,} states", "raise max_states")
        if count * self.actions > MOST_PAIRS:
            self._refuse(f"more than {MOST_PAIRS:,} pairs of a state and an action", "shrink it")

    def _require_room(self, states: int) -> None:
        needed = COPIES * WORD_BYTES * states * self._rows.shape[1]
        try:
            require_memory(needed, "room for more", "", host_limit)
        except TooLargeError as error:
            size = f"at least {len(self._numbers):,} states; {str(error).rstrip('. ')}"
            self._refuse(size, "make its states smaller")

    def _refuse(self, size: str, remedy: str) -> NoReturn:
        raise TooLargeError(
            f"the environment has {size}. {changing_fields(self.dynamics, self.rows)}Leave a "
            "clock, a counter or a key out with identify, and round a continuous field in step. "
            f"If the environment really is this large, {remedy}."
        ) from None
