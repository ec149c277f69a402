"""`from_arrays` builds a model from the dense or sparse matrices that other libraries use."""

__lazy_modules__ = ["scipy"]

import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike
from scipy import sparse

from softdp._build.assembly import Matrix, SciPyMatrix, assemble, is_sparse
from softdp._build.outcomes import differ_by_group, padded, with_entry_rewards, with_outcomes
from softdp._core.arrays import AnyArray, as_array, float_type, is_traced, lenient, namespace
from softdp._core.checks import Checks
from softdp._core.integers import wide_integers
from softdp._core.markers import PerStep
from softdp._core.memory import host_limit, require_memory
from softdp._model.mdp import MDP, arrays_of
from softdp._model.outcomes import Kept, differ, fits, with_ending
from softdp._transitions.dense import Dense
from softdp._transitions.outcomes import Averaged, Outcomes

type Ending = tuple[AnyArray, AnyArray] | None  # its `[..., S, A]` chance and `[S, A]` reward

PAIR_BYTES = 32  # even an unlisted pair has a reward, a row and the copies made to check them


def from_arrays(
    P: ArrayLike | SciPyMatrix | Sequence[SciPyMatrix],
    R: ArrayLike | SciPyMatrix | Sequence[SciPyMatrix],
    discount: ArrayLike,
    *,
    layout: str,
    states: ArrayLike | None = None,
    actions: ArrayLike | None = None,
    **options: Any,
) -> MDP:
    """Build a model from the arrays of QuantEcon, pymdptoolbox or a textbook.

    If at most 15% of the entries of `P` are non-zero, only those are stored, and rows of uneven
    length are not padded to the longest. A fuller `P` is stored dense, which is faster, unless it
    is a SciPy matrix with no more than 32,768 non-zeros. A traced `P` is always stored dense.

    Args:
        P: The transition probabilities, arranged as `layout` says.
        R: The rewards: one for each state, `[S]`, for each pair, `[S, A]` whatever the order of
            the axes of `P`, or for each transition, shaped like `P`. With `"pairs"`, they are
            `[N]` or `[N, S]`. The reward of a transition with probability 0 is ignored. An ending
            by `exit_prob` has no successor, so it pays a reward that is given for each transition
            only if that is the same for every successor. Otherwise it pays nothing. `risk` sees
            the reward of each transition.
        discount: `[...]`, in [0, 1].
        layout: With `"sas"`, `P` is `[S, A, S]` or a SciPy sparse `[S·A, S]`. With `"ass"`, it is
            `[A, S, S]`, a list of A dense or sparse matrices, or a sparse `[A·S, S]`. With
            `"pairs"`, it is a dense or sparse `[N, S]`, with one row for each allowed pair of a
            state and an action. Pairs that are not listed are forbidden.
        states: `[N]`, the state of each row. It is only for `"pairs"`.
        actions: `[N]`, the action of each row. It is only for `"pairs"`.
        **options: Further arguments of `MDP`, such as `terminal` or `horizon`.

    Returns:
        The `MDP`.

    Raises:
        ValueError: If a shape does not fit the layout, a pair is listed twice, or `MDP` refuses
            the numbers.
        TooLargeError: If the model does not fit in memory.

    Example:
        State 0 has two actions, and state 1 has only one.

        >>> import softdp
        >>> P, R = [[0.5, 0.5], [0, 1], [0, 1]], [5, 10, -1]
        >>> pairs = {"states": [0, 0, 1], "actions": [0, 1, 0]}
        >>> softdp.from_arrays(P, R, 0.95, layout="pairs", **pairs).rewards.tolist()
        [[5.0, 10.0], [-1.0, -inf]]
    """
    if layout not in ("sas", "ass", "pairs"):
        raise ValueError(f'layout must be "sas", "ass" or "pairs", got {layout!r}')
    if (layout == "pairs") != (states is not None) or (states is None) != (actions is None):
        raise ValueError('states and actions go together, with layout="pairs"')
    if is_traced(states, actions):
        raise TypeError("states and actions set the shape of the model, so they cannot be traced")
    matrices = _matrices("P", P), _matrices("R", R)
    if layout == "pairs":
        return _from_pairs(*matrices, discount, np.asarray(states), np.asarray(actions), options)
    return _from_layout(*matrices, discount, layout, options)


def _from_layout(P: Matrix, R: Matrix, discount: ArrayLike, layout: str, options: dict) -> MDP:
    """The model from arrays that have a row for every pair."""
    rows = _as_rows("P", P, layout)
    size = rows.shape[1]
    pairs = (size, rows.shape[0] // size)
    if is_sparse(R) and R.shape == pairs:
        R = R.toarray()
    if R.shape == (size,):
        rewards = namespace(R).broadcast_to(R[:, None], pairs)
    elif R.shape == pairs:
        rewards = R
    elif R.shape == P.shape or (
        (R.ndim == 3 or is_sparse(R)) and math.prod(R.shape) == math.prod(P.shape)
    ):
        R = _as_rows("R", R, layout)
        mdp = assemble(rows, _expected_rewards(rows, R, options).reshape(pairs), discount, options)
        return _with_each_reward(mdp, rows, R, np.arange(rows.shape[0]), options.get("exit_prob"))
    else:
        raise ValueError(
            f"R must have shape {pairs[:1]} (per state), {pairs} (per pair) or that of P, "
            f"got {R.shape}"
        )
    return assemble(rows, rewards, discount, options)


def _matrices(name: str, x: ArrayLike | SciPyMatrix) -> Matrix:
    """An array, or one sparse matrix with any list of matrices stacked."""
    if isinstance(x, np.ndarray) and x.dtype == object:
        x = list(x)
    if isinstance(x, list | tuple) and any(map(is_sparse, x)):
        if is_traced(x):
            raise TypeError(f"{name} mixes traced and SciPy sparse matrices; make them all dense")
        if len({np.shape(matrix) for matrix in x}) > 1:
            raise ValueError(f"the matrices in {name} differ in shape")
        return sparse.vstack([sparse.csr_array(matrix) for matrix in x], format="csr")
    return x if is_sparse(x) else as_array(name, x)


def _as_rows(name: str, x: Matrix, layout: str) -> Matrix:
    """The `[S·A, S]` matrix with one row for each s·A + a."""
    size = x.shape[-1] if x.ndim else 0
    if is_sparse(x) and x.ndim == 2 and size and x.shape[0] and x.shape[0] % size == 0:
        rows = sparse.csr_array(x)
        if layout == "ass":
            rows = rows[np.arange(x.shape[0]).reshape(-1, size).T.ravel()]
        return rows
    if x.ndim != 3 or 0 in x.shape or x.shape[layout == "ass"] != size:
        wanted = "[S, A, S]" if layout == "sas" else "[A, S, S]"
        raise ValueError(f"with layout={layout!r}, {name} must have shape {wanted}, got {x.shape}")
    if is_sparse(x):
        return _as_rows(name, x.reshape(-1, size), layout)
    advice = "Pass SciPy sparse matrices, or softdp.Sparse to MDP."
    require_memory(math.prod(x.shape) * x.dtype.itemsize, f"a dense {name} of {x.shape}", advice, host_limit)
    return (x if layout == "sas" else x.swapaxes(0, 1)).reshape(-1, size)


def _expected_rewards(rows: Matrix, rewards: Matrix, options: dict) -> AnyArray:
    """The `[N]` sums Σ p·r of `[N, S]` matrices. The reward of an impossible step is ignored.

    A reward that is the same for every successor belongs to the pair, so an ending pays it too.
    """
    if rewards.shape != rows.shape:
        raise ValueError("rewards per transition must have the shape of P")
    if is_traced(rows, rewards):  # one of them is dense already, and SciPy cannot be traced
        rows, rewards = (x.toarray() if is_sparse(x) else x for x in (rows, rewards))
    expected: AnyArray
    if is_sparse(rows) or is_sparse(rewards):
        entries = sparse.coo_array(rows)
        paid = np.where(entries.data > 0, np.ravel(rewards[entries.row, entries.col]), 0)
        expected = np.bincount(entries.row, entries.data * paid, rows.shape[0])
    else:
        xp = namespace(rows, rewards)
        # A derivative can make a step possible, and its reward then counts.
        counted = (rows > 0) | xp.isfinite(rewards) if is_traced(rows) else rows > 0
        rows = rows.astype(np.float32) if rows.dtype.name.endswith("float16") else rows
        expected = (rows * xp.where(counted, rewards, 0)).sum(-1)
    if options.get("exit_prob") is None:
        return expected
    return _common_rewards(rewards, expected)


def _common_rewards(rewards: Matrix, otherwise: AnyArray) -> AnyArray:
    """The `[N]` rewards of those rows of an `[N, S]` matrix whose entries are all the same."""
    low, high = (
        x.toarray().ravel() if is_sparse(x) else x for x in (rewards.min(1), rewards.max(1))
    )
    return namespace(otherwise, low).where(low == high, low, otherwise)


@lenient
def _with_each_reward(
    mdp: MDP, rows: Matrix, rewards: Matrix, pair: np.ndarray, exit_prob: ArrayLike | PerStep | None
) -> MDP:
    """The model with the outcomes in the `[N, S]` matrices of these `[N]` pairs."""
    model, shape = arrays_of(mdp), (mdp.num_states, mdp.num_actions)
    size, ending = math.prod(shape), None
    if exit_prob is not None:
        exits = np.ones(()) if isinstance(exit_prob, PerStep) else as_array("exit_prob", exit_prob)
        last = _common_rewards(rewards, np.zeros(len(pair)))
        last = _placed(last, pair, size, 0, last.dtype).reshape(shape)
        ending = exits[..., None, :, :] if model.timed and exits.ndim > 2 else exits, last
    if not is_traced(rows, rewards) and not isinstance(model.kernel, Dense):
        table = _sparse_outcomes(rows, rewards, pair, shape, ending)
    elif isinstance(model.kernel, Dense) or fits(size * shape[0], math.prod(rows.shape)):
        table = _dense_outcomes(rows, rewards, pair, shape, ending)
    else:
        table = Averaged()
    if isinstance(exit_prob, PerStep):  # the rows may sum to 1, and then no ending has a reward
        return with_outcomes(mdp, table and Averaged())
    if isinstance(table, Outcomes) and isinstance(model.kernel, Dense) and ending is None:
        return with_entry_rewards(mdp, table.rewards)
    return with_outcomes(mdp, table)


def _dense_outcomes(
    rows: Matrix, rewards: Matrix, pair: np.ndarray, shape: tuple[int, int], ending: Ending
) -> Kept:
    """An outcome for each successor, so that a derivative reaches those of probability 0."""
    size = math.prod(shape)

    def in_full(x: Matrix) -> AnyArray:
        x = x.toarray() if is_sparse(x) else x
        in_order = np.array_equal(pair, np.arange(size))
        return (x if in_order else _placed(x, pair, size, 0, x.dtype)).reshape(*shape, -1)

    table = Outcomes(None, in_full(rows), in_full(rewards))
    table = table if ending is None else with_ending(table, *ending)
    return table if differ(table.probs, table.rewards) else None


def _sparse_outcomes(
    rows: Matrix, rewards: Matrix, pair: np.ndarray, shape: tuple[int, int], ending: Ending
) -> Kept:
    """An outcome for each possible successor."""
    given = 0 if is_sparse(rows) else rows.size
    if is_sparse(rows):
        row, successor, prob = sparse.find(rows)
    else:
        row, successor = np.nonzero(rows := np.asarray(rows))
        prob = rows[row, successor]
    pair, paid = pair[row], np.ravel(rewards[row, successor]) if len(row) else prob
    varied = differ_by_group(pair, paid)
    if ending is not None and not varied:
        exits, last = ending
        other = np.isfinite(paid) & (paid != np.ravel(last)[pair])
        unlike = np.bincount(pair[other], minlength=last.size).reshape(shape) > 0
        varied = bool((unlike & (is_traced(exits) or exits > 0)).any())
    if not varied:
        return None
    table = padded(shape, pair, successor, prob, paid, given=given)
    return table if ending is None or isinstance(table, Averaged) else with_ending(table, *ending)


def _from_pairs(
    P: Matrix,
    R: Matrix,
    discount: ArrayLike,
    states: np.ndarray,
    actions: np.ndarray,
    options: dict,
) -> MDP:
    """The model from `[N, S]` rows for the `[N]` listed pairs. The others are forbidden."""
    checks = Checks()
    if P.ndim != 2 or 0 in P.shape or not states.shape == actions.shape == P.shape[:1]:
        raise ValueError(
            f'with layout="pairs", P must have shape [N, S], and states and actions [N]; got '
            f"{P.shape}, {states.shape} and {actions.shape}"
        )
    if states.dtype.kind not in "iu" or actions.dtype.kind not in "iu":
        raise ValueError("states and actions must be integers")
    size, states, actions = P.shape[1], wide_integers(states), wide_integers(actions)
    checks.within("states", states, 0, size - 1, f"from 0 to {size - 1}", 0)
    checks.within("actions", actions, 0, np.inf, "at least 0", 0)
    width = int(actions.max()) + 1
    pair = states.astype(np.int64) * width + actions
    repeated = np.ones(len(pair), bool)
    repeated[np.unique(pair, return_index=True)[1]] = False
    checks.refuse("actions", repeated, actions, "is {}, which this state already lists")
    each = None
    if R.shape == P.shape:
        each = sparse.csr_array(R) if is_sparse(R) else R
        R = _expected_rewards(P if is_traced(P) else sparse.csr_array(P), each, options)
    if R.shape != pair.shape:
        raise ValueError(f"R must have shape {pair.shape} or that of P, got {R.shape}")
    require_memory(
        size * width * PAIR_BYTES, f"{size:,} states × {width:,} actions", "Renumber the actions.", host_limit
    )
    rewards = _placed(R, pair, size * width, -np.inf, float_type(R, P))
    if is_traced(P):
        rows = _placed(P, pair, size * width, 0, float_type(P))
    else:
        entries = sparse.coo_array(P)
        places = pair[entries.row], entries.col
        rows = sparse.csr_array((entries.data, places), (size * width, size))
    mdp = assemble(rows, rewards.reshape(size, width), discount, options)
    return mdp if each is None else _with_each_reward(mdp, P, each, pair, options.get("exit_prob"))


def _placed(x: AnyArray, places: np.ndarray, size: int, fill: float, dtype: np.dtype) -> AnyArray:
    """`[size, ...]`, with the `[N, ...]` rows of `x` at the `[N]` places and `fill` elsewhere."""
    shape = size, *x.shape[1:]
    if is_traced(x):
        return jnp.full(shape, fill, dtype).at[places].set(x.astype(dtype))
    table = np.full(shape, fill, dtype)
    table[places] = x
    return table
