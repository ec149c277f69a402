"""The builders keep the reward of each outcome through these functions, for risk to read."""

import math

import numpy as np

from softdp._core.arrays import AnyArray, lenient
from softdp._model.mdp import MDP, arrays_of, with_model_arrays
from softdp._model.outcomes import Kept, fits, keeping, placed, storable
from softdp._transitions.dense import Dense
from softdp._transitions.outcomes import Averaged, Outcomes
from softdp._transitions.sparse import Sparse


@lenient
def with_outcomes(mdp: MDP, outcomes: Kept) -> MDP:
    """A new model with the outcomes whose mean rewards it was given."""
    return mdp if outcomes is None else with_model_arrays(mdp, keeping(arrays_of(mdp), outcomes))


def with_entry_rewards(mdp: MDP, rewards: AnyArray) -> MDP:
    """A model without `exit_prob`, with a reward for each entry of its table, which is shared."""
    model = arrays_of(mdp)
    table = model.kernel
    assert isinstance(table, Dense | Sparse)
    successors = table.next_states if isinstance(table, Sparse) else None
    paid = storable(table.probs, rewards, mdp.dtype)
    outcomes = Averaged() if paid is None else Outcomes(successors, table.probs, paid)
    return with_model_arrays(mdp, placed(model, outcomes))


def differ_by_group(group: np.ndarray, reward: np.ndarray) -> bool:
    """Whether two of these `[N]` finite rewards differ, although they are in the same group."""
    finite = np.isfinite(reward)
    group, reward = group[finite], reward[finite]
    one = np.zeros(group.max(initial=0) + 1, reward.dtype)
    one[group] = reward
    return bool((reward != one[group]).any())


def from_list(
    shape: tuple[int, int],
    pair: np.ndarray,
    successor: np.ndarray,
    prob: np.ndarray,
    reward: np.ndarray,
) -> Kept:
    """What to keep of `[N]` outcomes of the pairs s·A + a. The successor S is an ending."""
    columns = [x[prob > 0] for x in (pair, successor, prob, reward)]
    return padded(shape, *columns) if differ_by_group(columns[0], columns[3]) else None


def padded(
    shape: tuple[int, int], pair: np.ndarray, *columns: np.ndarray, given: int = 0
) -> Outcomes | Averaged:
    """The table of these `[N]` successors, chances and rewards, unless it is too large.

    They may have been picked from a larger number of `given` entries.
    """
    counts = np.bincount(pair, minlength=math.prod(shape))
    width = int(counts.max())
    if not fits(len(counts) * width, max(given, len(pair), len(counts))):
        return Averaged()
    order, used = np.argsort(pair, kind="stable"), np.arange(width) < counts.reshape(*shape, 1)

    def table(column: np.ndarray, dtype: type) -> np.ndarray:
        rows: np.ndarray = np.zeros(used.shape, dtype)
        rows[used] = column[order]
        return rows

    return Outcomes(*map(table, columns, (np.int32, float, float)))
