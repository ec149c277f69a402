"""Random resets and steps are drawn many times, and their outcomes are tallied."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from softdp._build.assembly import from_mean_outcomes
from softdp._build.environments.explorer import Explorer
from softdp._build.environments.table import ABSENT
from softdp._build.outcomes import differ_by_group, from_list
from softdp._core.records import record
from softdp._model.mdp import MDP
from softdp._model.outcomes import Kept, fits
from softdp._transitions.outcomes import Averaged

TALLIED = 2**14  # draws at a time, which keeps their sorting in the cache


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

    def model(self, shape: tuple[int, int], discount: ArrayLike, **options: Any) -> MDP:
        """The model of `shape` (S, A) with the mean rewards of these outcomes."""
        state, action = np.divmod(self.pair, shape[1])
        outcomes = self.successor, self.share, self.reward, self.successor == ABSENT
        # The agent acts in every one of these states, so each has its entropy.
        return from_mean_outcomes(
            shape, state, action, *outcomes, discount, terminal=None, **options
        )


class Payments:
    """Collects the different outcomes of each pair, rewards included, while they are few enough."""

    def __init__(self) -> None:
        self._parts: list[tuple[np.ndarray, ...]] = []
        self._splits = 0  # how many more outcomes there are than successors

    def add(
        self, pair: np.ndarray, successor: np.ndarray, weight: np.ndarray, reward: np.ndarray
    ) -> None:
        """Add `[N]` outcomes, whose weights are in proportion to their chances within a pair."""
        if fits(self._splits):
            self._parts.append((pair, successor, weight, reward))

    def add_draws(self, tally: Tally, group: np.ndarray, rewards: np.ndarray) -> None:
        """Add the draws behind a tally, given the group of each."""
        if not fits(self._splits):
            return
        if not differ_by_group(group, rewards):  # the usual case, which needs no sorting
            paid = np.empty(len(tally.pair))
            paid[group] = rewards
            self.add(tally.pair, tally.successor, tally.share, paid)
            return
        order = np.lexsort((rewards, group))
        group, rewards = group[order], rewards[order]
        first = np.flatnonzero(
            np.r_[True, (group[1:] != group[:-1]) | (rewards[1:] != rewards[:-1])]
        )
        self._splits += len(first) - len(tally.pair)
        counts, group = np.diff(first, append=len(group)), group[first]
        self.add(tally.pair[group], tally.successor[group], counts, rewards[first])

    def kept(self, shape: tuple[int, int]) -> Kept:
        """What a model of `shape` (S, A) keeps of them."""
        if not fits(self._splits):
            return Averaged()
        pair, successor, weight, reward = map(np.concatenate, zip(*self._parts, strict=True))
        successor = np.where(successor == ABSENT, shape[0], successor)
        return from_list(shape, pair, successor, weight, reward)


def draw_starts(explorer: Explorer, draws: int) -> tuple[np.ndarray, bool]:
    """The states that `reset` gave, and whether it is certain."""
    first, certain = explorer.starts()
    numbers = [explorer.number(first[: 1 if certain else draws])]
    for done in () if certain else range(explorer.size, draws, explorer.size):
        numbers.append(explorer.number(explorer.starts()[0][: draws - done]))
    return np.concatenate(numbers), certain


def draw_steps(
    explorer: Explorer, pairs: np.ndarray, samples: int, payments: Payments
) -> Iterator[Tally]:
    """The outcomes of `samples` draws of each pair, which are also added to `payments`."""
    together = max(TALLIED // samples, 1)
    for start in range(0, len(pairs), together):
        drawn = np.repeat(pairs[start:][:together], samples)
        batches = [(to, outcomes.reward) for to, outcomes in explorer.draw(drawn)]
        successors, rewards = map(np.concatenate, zip(*batches, strict=True))
        tally, group = _tally(drawn, successors, rewards, samples)
        payments.add_draws(tally, group, rewards)
        yield tally


def _tally(
    pairs: np.ndarray, successors: np.ndarray, rewards: np.ndarray, samples: int
) -> tuple[Tally, np.ndarray]:
    """The tally of these draws, and the group of each."""
    codes = (pairs.astype(np.int64) << 32) | (successors - ABSENT)
    groups = np.unique(codes)
    group = np.searchsorted(groups, codes)
    counts = np.bincount(group)
    mean = np.bincount(group, rewards) / counts
    with np.errstate(invalid="ignore"):  # a reward of −inf forbids the action
        variance = np.bincount(group, (rewards - mean[group]) ** 2) / counts
    tally = Tally(groups >> 32, (groups & (2**32 - 1)) + ABSENT, counts / samples, mean, variance)
    return tally, group
