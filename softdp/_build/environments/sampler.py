"""Random resets and steps are drawn many times, and their outcomes are tallied."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from softdp._build.assembly import from_outcomes
from softdp._build.environments.explorer import Explorer
from softdp._build.environments.table import ABSENT
from softdp._core.records import record
from softdp._model.mdp import MDP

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
        """The model of `shape` (S, A) with these outcomes."""
        state, action = np.divmod(self.pair, shape[1])
        outcomes = self.successor, self.share, self.reward, self.successor == ABSENT
        # The agent acts in every one of these states, so each has its entropy.
        return from_outcomes(shape, state, action, *outcomes, discount, terminal=None, **options)


def draw_starts(explorer: Explorer, draws: int) -> tuple[np.ndarray, bool]:
    """The states that `reset` gave, and whether it is certain."""
    first, certain = explorer.starts()
    numbers = [explorer.number(first[: 1 if certain else draws])]
    for done in () if certain else range(explorer.size, draws, explorer.size):
        numbers.append(explorer.number(explorer.starts()[0][: draws - done]))
    return np.concatenate(numbers), certain


def draw_steps(explorer: Explorer, pairs: np.ndarray, samples: int) -> Iterator[Tally]:
    """The outcomes of `samples` draws of each pair."""
    together = max(TALLIED // samples, 1)
    for start in range(0, len(pairs), together):
        drawn = np.repeat(pairs[start:][:together], samples)
        batches = [(to, outcomes.reward) for to, outcomes in explorer.draw(drawn)]
        successors, rewards = map(np.concatenate, zip(*batches, strict=True))
        yield _tally(drawn, successors, rewards, samples)


def _tally(pairs: np.ndarray, successors: np.ndarray, rewards: np.ndarray, samples: int) -> Tally:
    codes = (pairs.astype(np.int64) << 32) | (successors - ABSENT)
    groups = np.unique(codes)
    group = np.searchsorted(groups, codes)
    counts = np.bincount(group)
    mean = np.bincount(group, rewards) / counts
    with np.errstate(invalid="ignore"):  # a reward of −inf forbids the action
        variance = np.bincount(group, (rewards - mean[group]) ** 2) / counts
    return Tally(groups >> 32, (groups & (2**32 - 1)) + ABSENT, counts / samples, mean, variance)
