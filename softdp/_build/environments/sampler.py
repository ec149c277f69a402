"""Random resets and steps are drawn many times, in wide batches, and their outcomes tallied."""

import functools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from softdp._build.environments.dynamics import Dynamics
from softdp._build.environments.explorer import Explorer
from softdp._build.environments.table import ABSENT, Table
from softdp._core.records import record

MOST_DRAWS, MOST_WORDS = 2**13, 2**20  # a batch is within both, which keeps it in the cache


@record
class Tally:
    """The draws of some pairs s·A + a, grouped by successor. All fields are `[N]`.

    Attributes:
        successor: `ABSENT` where the episode ended.
        share: of the pair's draws.
        reward, variance: the mean and the variance of the reward within the group.
    """

    pair: Any
    successor: Any
    share: Any
    reward: Any
    variance: Any


class Sampler:
    """Draws from an explorer's environment, and hands it the new states that turn up."""

    def __init__(self, explorer: Explorer, key: Array) -> None:
        self._explorer, self._key, self._calls = explorer, key, 0
        dynamics, actions = explorer.dynamics, explorer.actions
        self._size = max(min(MOST_DRAWS, MOST_WORDS // dynamics.encoding.width), 1)
        self._reset = jax.jit(functools.partial(_reset, dynamics, self._size))
        self._step = jax.jit(functools.partial(_step, dynamics, actions))
        self._compare = jax.jit(functools.partial(_compare, dynamics))

    def starts(self, draws: int) -> tuple[np.ndarray, np.ndarray, bool]:
        """The states that `reset` gave, one batch of its rows, and whether it is certain."""
        numbers: list[np.ndarray] = []
        for done in range(0, draws, self._size):
            rows, certain = map(np.asarray, self._reset(*self._stream()))
            rows = rows[: 1 if certain else draws - done]
            numbers.append(self._number(rows))
            if certain:
                break
        return np.concatenate(numbers), rows, bool(certain)

    def tallies(self, pairs: np.ndarray, samples: int) -> Iterator[Tally]:
        """The outcomes of `samples` draws of each pair."""
        together = max(self._size // samples, 1)
        for start in range(0, len(pairs), together):
            drawn, successors, rewards = np.repeat(pairs[start:][:together], samples), [], []
            for number, reward, done, rows in self._steps(drawn):
                if (new := (number == ABSENT) & ~done).any():
                    number[new] = self._number(rows[new])
                successors.append(number)
                rewards.append(reward)
            yield _tally(drawn, np.concatenate(successors), np.concatenate(rewards), samples)

    def check_merges(self, starts: np.ndarray) -> None:
        """Refuse an `identify` under which a state acts otherwise than the one standing for it.

        Each state is compared with up to two others that one step or `reset` led to.
        """
        explorer, held = self._explorer, self._explorer.rows()
        others, first = np.stack([held, held]), np.ones(len(held), bool)

        def note(number: np.ndarray, rows: np.ndarray) -> None:
            other = (number != ABSENT) & (rows != held[number]).any(1)
            number, rows = number[other], rows[other]
            others[0, number[first[number]]], others[1, number] = rows[first[number]], rows
            first[number] = False

        note(self._number(starts), starts)
        for number, _, _, rows in self._steps(np.arange(len(held) * explorer.actions)):
            note(number, rows)
        side, state = np.nonzero((others != held).any(2))
        for start in range(0, len(state) * explorer.actions, self._size):
            job, action = np.divmod(start + np.arange(self._size), explorer.actions)
            job %= len(state)
            rows = held[state[job]], others[side[job], state[job]]
            differ = np.asarray(self._compare(*self._stream(), *rows, action.astype(np.int32)))
            if differ.any():
                i = differ.argmax()
                raise ValueError(_bad_merge(explorer.dynamics, action[i], rows[0][i], rows[1][i]))

    def _steps(self, pairs: np.ndarray) -> Iterator[tuple[np.ndarray, ...]]:
        for start in range(0, len(pairs), self._size):
            part = pairs[start:][: self._size].astype(np.int32)
            padded = np.pad(part, (0, self._size - len(part)), "edge")
            result = self._step(self._explorer.table, *self._stream(), padded)
            yield tuple(np.array(x)[: len(part)] for x in result)

    def _number(self, rows: np.ndarray) -> np.ndarray:
        words = rows[:, : self._explorer.table.width]
        order = np.lexsort(words.T)
        leads = np.append(True, (words[order[1:]] != words[order[:-1]]).any(1))
        numbers = np.empty(len(rows), np.int32)
        numbers[order] = self._explorer.add(rows[order[leads]])[np.cumsum(leads) - 1]
        return numbers

    def _stream(self) -> tuple[Array, np.uint32]:
        self._calls += 1
        return self._key, np.uint32(self._calls)


def _keys(key: Array, call: Array, size: int) -> Array:
    return jax.random.split(jax.random.fold_in(key, call), size)


def _reset(dynamics: Dynamics, size: int, key: Array, call: Array) -> tuple[Array, Array]:
    return jax.vmap(dynamics.start)(_keys(key, call, size)), dynamics.start_is_certain(key)


def _step(
    dynamics: Dynamics, actions: int, table: Table, key: Array, call: Array, pairs: Array
) -> tuple[Array, ...]:
    keys = _keys(key, call, len(pairs))
    row, reward, done = jax.vmap(dynamics.step)(keys, table.rows[pairs // actions], pairs % actions)
    return jnp.where(done, ABSENT, table.find(row)), reward, done, row


def _compare(
    dynamics: Dynamics, key: Array, call: Array, held: Array, others: Array, actions: Array
) -> Array:
    keys, width = _keys(key, call, len(actions)), dynamics.encoding.identity.width
    both = jax.vmap(jax.vmap(dynamics.step), (None, 0, None))
    row, reward, done = both(keys, jnp.stack([held, others]), actions)
    moved = ~done[0] & (row[0, :, :width] != row[1, :, :width]).any(1)
    return moved | (done[0] != done[1]) | (reward[0] < reward[1]) | (reward[0] > reward[1])


def _bad_merge(dynamics: Dynamics, action: int, held: np.ndarray, other: np.ndarray) -> str:
    layout = dynamics.encoding.state
    unequal = (held != other)[-layout.width :]
    values = (jax.tree.leaves(dynamics.encoding.unpack(row)) for row in (held, other))
    fields = ", ".join(
        f"{name} ({x} and {y})" if x.ndim == 0 else name
        for name, part, x, y in zip(layout.names, layout.columns, *values, strict=True)
        if unequal[part].any()
    )
    return (
        f"identify merges two states in which action {action} has different outcomes. They differ "
        f"in {fields}. Keep what matters in identify; if that is a time limit, take it out of "
        "step and pass it as horizon."
    )


def _tally(pairs: np.ndarray, successors: np.ndarray, rewards: np.ndarray, samples: int) -> Tally:
    codes = (pairs.astype(np.int64) << 32) | (successors - ABSENT)
    groups = np.unique(codes)
    group = np.searchsorted(groups, codes)
    counts = np.bincount(group)
    mean = np.bincount(group, rewards) / counts
    with np.errstate(invalid="ignore"):  # a reward of −inf forbids the action
        variance = np.bincount(group, (rewards - mean[group]) ** 2) / counts
    return Tally(groups >> 32, (groups & (2**32 - 1)) + ABSENT, counts / samples, mean, variance)
