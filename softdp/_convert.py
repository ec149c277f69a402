"""Models from other libraries' forms. Only here is concrete input compressed."""

import math
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from softdp._arrays import Array, as_array, float_type, namespace
from softdp._checks import BadValue, Checks, require_memory, subscript
from softdp._formats.base import NO_PROBABILITY
from softdp._formats.ragged import from_csr
from softdp._integers import wide_integers
from softdp._mdp import MDP

DENSEST = 0.15  # a matrix with a larger share of non-zeros is faster left dense
SMALL = 2**15  # and so is one with fewer entries than this


def from_arrays(
    P: Any,
    R: Any,
    discount: Any,
    *,
    layout: str,
    states: Any = None,
    actions: Any = None,
    **options: Any,
) -> MDP:
    """A model from the arrays of QuantEcon, pymdptoolbox or a textbook.

    Input that is mostly zeros is compressed, and memory then follows the non-zeros.

    Args:
        P: with layout "sas", `[S, A, S]`, or a SciPy sparse `[S·A, S]`. With "ass", `[A, S, S]`,
            a list of A matrices (dense or sparse), or a sparse `[A·S, S]`. With "pairs", `[N, S]`,
            dense or sparse: one row for each allowed pair `(states[n], actions[n])`.
        R: per state `[S]`, per pair `[S, A]` (`[N]` with "pairs"), or per transition, like `P`.
            An ending by `exit_prob` is no transition: it pays only a reward that is the same
            for every successor.
        options: further arguments of `MDP`.
    """
    if layout not in ("sas", "ass", "pairs"):
        raise ValueError(f'layout must be "sas", "ass" or "pairs", got {layout!r}')
    if (layout == "pairs") != (states is not None) or (states is None) != (actions is None):
        raise ValueError('states and actions go together, with layout="pairs"')
    P, R = _matrices("P", P), _matrices("R", R)
    if layout == "pairs":
        return _from_pairs(P, R, discount, states, actions, options)
    rows = _as_rows("P", P, layout)
    size = rows.shape[1]
    pairs = (size, rows.shape[0] // size)
    if _is_sparse(R) and R.shape == pairs:
        R = R.toarray()
    if R.shape == (size,):
        rewards = namespace(R).broadcast_to(R[:, None], pairs)
    elif R.shape == pairs:
        rewards = R
    elif R.shape == P.shape or (
        (R.ndim == 3 or _is_sparse(R)) and math.prod(R.shape) == math.prod(P.shape)
    ):
        rewards = _expected_rewards(rows, _as_rows("R", R, layout), options).reshape(pairs)
    else:
        raise ValueError(
            f"R must have shape {pairs[:1]} (per state), {pairs} (per pair) or that of P, "
            f"got {R.shape}"
        )
    return _assemble(rows, rewards, discount, options)


def from_gymnasium(env: Any, discount: Any, *, time_limit: bool = False, **options: Any) -> MDP:
    """The model of a Gymnasium environment that publishes its table `P`.

    Ending belongs to the transition, through `exit_prob`; a state whose every action ends with no
    reward is terminal. Taxi's advisory action mask is not part of `P`, and is not applied.
    States and actions are numbered from 0. If a `Discrete` space starts elsewhere, its own numbers
    become the names.

    Args:
        env: an environment or its id. Wrappers that could change it are refused.
        time_limit: take the environment's `max_episode_steps` as the horizon.
        options: further arguments of `MDP`, except `exit_prob`, which the environment sets.
    """
    try:
        import gymnasium
    except ImportError as error:
        raise ImportError("from_gymnasium needs Gymnasium: install softdp[gymnasium]") from error

    if options.get("exit_prob") is not None:
        raise ValueError(
            "exit_prob cannot be given, because the environment's table says when an episode "
            "ends. For a constant chance p of ending, multiply the discount by 1 - p."
        )
    if time_limit not in (True, False, None):
        raise ValueError(f"time_limit must be True or False, got {time_limit!r}; see horizon")
    if isinstance(env, str):
        try:
            env = gymnasium.make(env)
        except gymnasium.error.Error as error:
            raise ValueError(f"cannot make the Gymnasium environment {env!r}: {error}") from error
    core, limit = _unwrap(env, gymnasium.wrappers)
    name = type(core).__name__
    if not isinstance(getattr(core, "P", None), Mapping | list):
        raise ValueError(f"{name} does not publish a transition table P")
    if getattr(core, "fickle_passenger", False):
        raise ValueError(
            "Taxi's table P leaves out fickle_passenger, so it is not this environment"
        )
    if time_limit:
        if limit is None:
            raise ValueError(f"time_limit is set, but {name} has no max_episode_steps")
        if options.get("horizon") not in (None, limit):
            raise ValueError(
                f"horizon is {options['horizon']}, but time_limit sets it to {limit}; drop one"
            )
        options["horizon"] = limit
    states, actions = (_elements(core, space) for space in ("observation_space", "action_space"))
    for key, elements in (("state_names", states), ("action_names", actions)):
        if elements.start and options.get(key) is None:
            options[key] = elements
    shape = len(states), len(actions)
    outcomes = [
        (s, a, *rest) for s, a in np.ndindex(shape) for rest in _listed(core, states[s], actions[a])
    ]
    state, action, prob, successor, reward, done = map(np.array, zip(*outcomes, strict=True))
    successor = np.where(done, states.start, wide_integers(successor)) - states.start
    options.setdefault("initial", getattr(core, "initial_state_distrib", None))
    return from_outcomes(shape, state, action, successor, prob, reward, done, discount, **options)


def _elements(core: Any, name: str) -> range:
    """The integers in one of an environment's spaces."""
    space = getattr(core, name)
    if np.ndim(getattr(space, "n", ())):
        raise ValueError(f"the {name} of {type(core).__name__} must be Discrete, got {space}")
    start = int(getattr(space, "start", 0))
    return range(start, start + int(space.n))


def _listed(core: Any, state: int, action: int) -> Any:
    """The outcomes of one action in an environment's table."""
    try:
        return core.P[state][action]
    except LookupError:
        raise ValueError(f"the table of {type(core).__name__} lacks P[{state}][{action}]") from None


def from_outcomes(
    shape: tuple[int, int],
    state: np.ndarray,
    action: np.ndarray,
    successor: np.ndarray,
    prob: np.ndarray,
    reward: np.ndarray,
    done: np.ndarray,
    discount: Any,
    **options: Any,
) -> MDP:
    """A model of `shape` (S, A) from p(s', r, done | s, a), given as one list entry per outcome.

    A pair without outcomes is forbidden. A state without any, or whose every outcome ends the
    episode with no reward, is terminal.
    """
    from scipy import sparse

    checks, done, prob = Checks(), done.astype(bool), prob.astype(float)
    checks.within("probability", prob, 0, np.finfo(float).max, "finite and >= 0", 0)
    outside = ~done & ((successor < 0) | (successor >= shape[0]))
    checks.refuse("next_state", outside, successor, f"is {{}}; there are {shape[0]} states")
    pair, size = state * shape[1] + action, math.prod(shape)

    def per_pair(amounts: np.ndarray) -> np.ndarray:
        return np.bincount(pair, amounts, size).reshape(shape)

    listed, mass = per_pair(np.ones(len(pair))) > 0, per_pair(prob)
    scale = np.where(abs(mass - 1) < 1e-4, mass, 1)  # beyond that, let the model object
    rewards = np.where(listed, per_pair(prob * np.where(prob > 0, reward, 0)) / scale, -np.inf)
    lively = per_pair(prob * (~done | (reward != 0))) > 0
    options.setdefault("terminal", ~(lively | (listed & (abs(mass - 1) >= 1e-4))).any(1))
    rows = sparse.csr_array((prob[~done], (pair[~done], successor[~done])), shape=(size, shape[0]))
    options["exit_prob"] = per_pair(prob * done)
    if not (np.any(options["terminal"]) or done.any()):
        del options["terminal"], options["exit_prob"]
    return _assemble(rows, rewards, discount, options)


def _unwrap(env: Any, wrappers: Any) -> tuple[Any, int | None]:
    """The bare environment and its time limit."""
    harmless = (
        "TimeLimit OrderEnforcing PassiveEnvChecker RecordEpisodeStatistics RecordVideo "
        "RenderCollection HumanRendering"
    )
    kinds = [getattr(wrappers, name) for name in harmless.split()]
    if not hasattr(env, "unwrapped"):
        raise TypeError(f"env must be a Gymnasium environment or its id, got {type(env).__name__}")
    limits = []
    while env is not env.unwrapped:
        if type(env) not in kinds:
            raise ValueError(
                f"the wrapper {type(env).__name__} may change rewards, actions or observations, "
                "which the table P would not show. To ignore it, pass env.unwrapped."
            )
        if isinstance(env, wrappers.TimeLimit):
            limits.append(env.spec.max_episode_steps if env.spec else env._max_episode_steps)
        env = env.env
    return env, min(limits, default=None)


def _is_sparse(x: Any) -> bool:
    return hasattr(x, "tocsr")


def _matrices(name: str, x: Any) -> Any:
    """An array, or one sparse matrix with any list of matrices stacked."""
    from scipy import sparse

    listed = isinstance(x, list | tuple) or (isinstance(x, np.ndarray) and x.dtype == object)
    if listed and any(map(_is_sparse, x)):
        if len({np.shape(matrix) for matrix in x}) > 1:
            raise ValueError(f"the matrices in {name} differ in shape")
        return sparse.vstack([sparse.csr_array(matrix) for matrix in x], format="csr")
    return x if _is_sparse(x) else as_array(name, list(x) if listed else x)


def _as_rows(name: str, x: Any, layout: str) -> Any:
    """A matrix with one row for each s·A + a."""
    from scipy import sparse

    size = x.shape[-1] if x.ndim else 0
    if _is_sparse(x) and x.ndim == 2 and size and x.shape[0] and x.shape[0] % size == 0:
        rows = sparse.csr_array(x)
        if layout == "ass":
            rows = rows[np.arange(x.shape[0]).reshape(-1, size).T.ravel()]
        return rows
    if x.ndim != 3 or 0 in x.shape or x.shape[layout == "ass"] != size:
        wanted = "[S, A, S]" if layout == "sas" else "[A, S, S]"
        raise ValueError(f"with layout={layout!r}, {name} must have shape {wanted}, got {x.shape}")
    if _is_sparse(x):
        return _as_rows(name, x.reshape(-1, size), layout)
    advice = "Pass SciPy sparse matrices, or softdp.Sparse to MDP."
    require_memory(math.prod(x.shape) * x.dtype.itemsize, f"a dense {name} of {x.shape}", advice)
    return (x if layout == "sas" else x.swapaxes(0, 1)).reshape(-1, size)


def _expected_rewards(rows: Any, rewards: Any, options: dict) -> Array:
    """Σ p·r for each row. A reward on a transition that cannot happen is ignored.

    A reward that is the same for every successor belongs to the pair, so an ending pays it too.
    """
    from scipy import sparse

    if rewards.shape != rows.shape:
        raise ValueError("rewards per transition must have the shape of P")
    if _is_sparse(rows) or _is_sparse(rewards):
        entries = sparse.coo_array(rows)
        paid = np.where(entries.data > 0, np.ravel(rewards[entries.row, entries.col]), 0)
        expected = np.bincount(entries.row, entries.data * paid, rows.shape[0])
    else:
        expected = (rows * namespace(rows, rewards).where(rows > 0, rewards, 0)).sum(-1)
    if options.get("exit_prob") is None:
        return expected
    low, high = (
        x.toarray().ravel() if _is_sparse(x) else x for x in (rewards.min(1), rewards.max(1))
    )
    return namespace(expected, low).where(low == high, low, expected)


def _from_pairs(P: Any, R: Any, discount: Any, states: Any, actions: Any, options: dict) -> MDP:
    from scipy import sparse

    states, actions, checks = np.asarray(states), np.asarray(actions), Checks()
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
    if R.shape == P.shape:
        R = sparse.csr_array(R) if _is_sparse(R) else R
        R = _expected_rewards(sparse.csr_array(P), R, options)
    if R.shape != pair.shape:
        raise ValueError(f"R must have shape {pair.shape} or that of P, got {R.shape}")
    require_memory(
        size * width * 32, f"{size:,} states × {width:,} actions", "Renumber the actions."
    )
    rewards = np.full(size * width, -np.inf, float_type(R, P))
    rewards[pair] = R
    entries = sparse.coo_array(P)
    rows = sparse.csr_array((entries.data, (pair[entries.row], entries.col)), (size * width, size))
    return _assemble(rows, rewards.reshape(size, width), discount, options)


def _assemble(rows: Any, rewards: Array, discount: Any, options: dict) -> MDP:
    """The model whose row s·A + a is that of a dense or sparse matrix, in the faster format."""
    from scipy import sparse

    size, entries = rows.shape[1], math.prod(rows.shape)
    if isinstance(rows, jax.core.Tracer):
        return MDP(rows.reshape(size, -1, size), rewards, discount, **options)
    if _is_sparse(rows):
        if rows.nnz > max(DENSEST * entries, SMALL):
            rows = rows.toarray()
    elif np.count_nonzero(rows := np.asarray(rows)) <= DENSEST * entries:
        rows = sparse.csr_array(rows if rows.dtype.itemsize >= 4 else rows.astype(np.float32))
    if not _is_sparse(rows):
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
