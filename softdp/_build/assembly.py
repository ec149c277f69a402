"""The converters share these steps, which turn rows or outcomes into a model.

This is the only place where concrete input is compressed.
"""

__lazy_modules__ = ["scipy"]

import math
from typing import Any, TypeGuard

import jax
import numpy as np
from numpy.typing import ArrayLike
from scipy import sparse

from softdp._build.outcomes import from_list, with_outcomes
from softdp._core.arrays import AnyArray
from softdp._core.checks import BadValue, Checks, subscript
from softdp._model.mdp import MDP
from softdp._transitions.ragged import from_csr
from softdp._transitions.rows import NO_PROBABILITY

type SciPyMatrix = sparse.sparray | sparse.spmatrix
type Matrix = AnyArray | SciPyMatrix

DENSEST = 0.15  # a matrix with a larger share of non-zeros is faster left dense
SMALL = 2**15  # and so is one with fewer entries than this
# Outcomes whose probabilities sum to 1 within this are averaged as if the sum were exact. It is
# looser than the model's own check, which is left to refuse the others.
NEARLY_ONE = 1e-4


def is_sparse(x: object) -> TypeGuard[SciPyMatrix]:
    """Whether this is a sparse matrix or array of SciPy."""
    return hasattr(x, "tocsr")


def from_outcomes(
    shape: tuple[int, int],
    state: np.ndarray,
    action: np.ndarray,
    successor: np.ndarray,
    prob: np.ndarray,
    reward: np.ndarray,
    done: np.ndarray,
    discount: ArrayLike,
    **options: Any,
) -> MDP:
    """A model of `shape` (S, A) from p(s', r, done | s, a), given as `[N]` arrays of outcomes.

    A pair without outcomes is forbidden. A state without any, or whose every outcome ends the
    episode with no reward, is terminal.
    """
    mdp = from_mean_outcomes(
        shape, state, action, successor, prob, reward, done, discount, **options
    )
    pair, successor = state * shape[1] + action, np.where(done, shape[0], successor)
    return with_outcomes(mdp, from_list(shape, pair, successor, prob, reward))


def from_mean_outcomes(
    shape: tuple[int, int],
    state: np.ndarray,
    action: np.ndarray,
    successor: np.ndarray,
    prob: np.ndarray,
    reward: np.ndarray,
    done: np.ndarray,
    discount: ArrayLike,
    **options: Any,
) -> MDP:
    """The same as `from_outcomes`, but every outcome pays the mean reward of its pair."""
    checks, done, prob = Checks(), done.astype(bool), prob.astype(float)
    checks.within("probability", prob, 0, np.finfo(float).max, "finite and >= 0", 0)
    outside = ~done & ((successor < 0) | (successor >= shape[0]))
    checks.refuse("next_state", outside, successor, f"is {{}}; there are {shape[0]} states")
    pair, size = state * shape[1] + action, math.prod(shape)

    def per_pair(amounts: np.ndarray) -> np.ndarray:
        return np.bincount(pair, amounts, size).reshape(shape)

    listed, mass = per_pair(np.ones(len(pair))) > 0, per_pair(prob)
    scale = np.where(abs(mass - 1) < NEARLY_ONE, mass, 1)
    rewards = np.where(listed, per_pair(prob * np.where(prob > 0, reward, 0)) / scale, -np.inf)
    lively = per_pair(prob * (~done | (reward != 0))) > 0
    options.setdefault("terminal", ~(lively | (listed & (abs(mass - 1) >= NEARLY_ONE))).any(1))
    rows = sparse.csr_array((prob[~done], (pair[~done], successor[~done])), shape=(size, shape[0]))
    options["exit_prob"] = per_pair(prob * done)
    if not (np.any(options["terminal"]) or done.any()):
        del options["terminal"], options["exit_prob"]
    return assemble(rows, rewards, discount, options)


def assemble(rows: Matrix, rewards: AnyArray, discount: ArrayLike, options: dict) -> MDP:
    """The model with these `[S·A, S]` rows and `[S, A]` rewards, in the faster format."""
    size, entries = rows.shape[1], math.prod(rows.shape)
    if isinstance(rows, jax.core.Tracer):
        return MDP(rows.reshape(size, -1, size), rewards, discount, **options)
    if is_sparse(rows):
        if rows.nnz > max(DENSEST * entries, SMALL):
            rows = rows.toarray()
    elif np.count_nonzero(rows := np.asarray(rows)) <= DENSEST * entries:
        rows = sparse.csr_array(rows if rows.dtype.itemsize >= 4 else rows.astype(np.float32))
    if not is_sparse(rows):
        return MDP(rows.reshape(size, -1, size), rewards, discount, **options)
    actions = rows.shape[0] // size
    try:
        return MDP(from_csr(rows, actions), rewards, discount, **options)
    except BadValue as error:
        if error.argument.startswith("transitions"):  # name the successor, not its place in a list
            state, action = error.index[:2]
            row = rows[[state * actions + action]].toarray()[0]
            if (bad := ~((row >= 0) & (row < np.inf))).any():
                entry = subscript("transitions", (state, action, int(bad.argmax())))
                raise ValueError(f"{entry} {NO_PROBABILITY.format(row[bad][0])}") from None
        raise
