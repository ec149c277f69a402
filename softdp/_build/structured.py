"""These functions build operators for two common kinds of structure."""

import jax.numpy as jnp
import numpy as np
from jax import Array, random
from numpy.typing import ArrayLike

from softdp._backend.kernels import materialised, product, take
from softdp._core.arrays import AnyArray, as_array, float_type, namespace, widen
from softdp._core.checks import Checks
from softdp._core.integers import wide_integers
from softdp._transitions.operator import Operator
from softdp._transitions.sparse import Sparse, weighted_rows


def post_decision(index: ArrayLike, rows: ArrayLike | Sparse) -> Operator:
    """Build transitions in which many pairs of a state and an action share a row.

    The action leads for certain to one of M post-decision states, such as the stock after an
    order, and chance acts from there. A backup then takes one pass over the M rows and one look-up
    for each pair.

    Args:
        index: `[S, A]` integers from 0 to M − 1, the post-decision state of each pair.
        rows: `[M, S]`, the probabilities of the next state from each post-decision state. It may
            also be `Sparse(next_states, probs)`, with two `[M, K]` arrays.

    Returns:
        An `Operator`, to pass to `MDP` as its transitions.

    Raises:
        ValueError: If the shapes disagree, or an index or a probability is out of range.

    Example:
        The stock is 0 or 1. Action 1 fills it up, and then a unit sells with a chance of 3/4.

        >>> import softdp
        >>> transitions = softdp.post_decision([[0, 1], [1, 1]], [[1, 0], [0.75, 0.25]])
        >>> mdp = softdp.MDP(transitions, [[0, 0], [0, 0]], 0.5)
        >>> softdp.q_values(mdp, [0, 8]).tolist()
        [[0.0, 1.0], [1.0, 1.0]]
    """
    checks = Checks()
    index = _integers("index", index, 2)
    probs = _probabilities(checks, "rows", rows.probs if isinstance(rows, Sparse) else rows)
    successors = (
        _integers("rows.next_states", rows.next_states, 2) if isinstance(rows, Sparse) else None
    )
    if probs.shape[1:] != (len(index),) if successors is None else probs.shape != successors.shape:
        raise ValueError(f"rows must be [M, {len(index)}], or Sparse with two [M, K] arrays")
    if successors is not None:
        successors = _in_range(checks, "rows.next_states", successors, len(index))
    index = _in_range(checks, "index", index, len(probs))
    params = {"index": index, "next_states": successors, "probs": _flagged(checks, probs)}
    return Operator(_expect_shared, params, terms=probs.shape[1], choose=_choose, draw=_draw_shared)


def with_exogenous(moves: ArrayLike | Sparse, chain: ArrayLike) -> Operator:
    """Build the transitions of a controlled state x beside an independent Markov chain y.

    If x takes X values and y takes Y, the model's state is s = x·Y + y. The action sets the next
    x, and y moves by `chain` whatever the action is. A backup applies the chain once for each x,
    and not once for each action.

    Args:
        moves: `[X, Y, A]` integers, the next x. If that is random, pass
            `Sparse(next_states, probs)`, with two `[X, Y, A, K]` arrays.
        chain: `[Y, Y]`, the probabilities of the next y. Each row sums to 1.

    Returns:
        An `Operator` over X·Y states, to pass to `MDP` as its transitions.

    Raises:
        ValueError: If the shapes disagree, or a move or a probability is out of range.

    Example:
        Action a sets x to a, while y stays as it is with a chance of 3/4.

        >>> import numpy as np, softdp
        >>> moves = np.broadcast_to([0, 1], (2, 2, 2))
        >>> transitions = softdp.with_exogenous(moves, [[0.75, 0.25], [0.25, 0.75]])
        >>> mdp = softdp.MDP(transitions, np.zeros((4, 2)), 0.5)
        >>> softdp.q_values(mdp, [0, 0, 0, 8]).tolist()
        [[0.0, 1.0], [0.0, 3.0], [0.0, 1.0], [0.0, 3.0]]
    """
    checks = Checks()
    chain = _probabilities(checks, "chain", chain)
    if isinstance(moves, Sparse):
        index = _integers("moves", moves.next_states, 4)
    else:
        index = _integers("moves", moves, 3)
    size, outside = index.shape[:2]
    if chain.shape != (outside, outside):
        raise ValueError(f"chain must have shape {(outside, outside)}, got {chain.shape}")
    index = _in_range(checks, "moves", index, size)
    index = index * outside + np.arange(outside, dtype=np.int32).reshape(
        -1, *[1] * (index.ndim - 2)
    )
    probs = None
    if isinstance(moves, Sparse):
        probs = _probabilities(checks, "moves.probs", moves.probs, 4)
        if probs.shape != index.shape:
            raise ValueError(f"moves.probs must have shape {index.shape}, got {probs.shape}")
        probs = probs.reshape(size * outside, *probs.shape[2:])
    index = index.reshape(size * outside, *index.shape[2:])
    params = {"index": index, "weights": probs, "chain": _flagged(checks, chain)}
    terms = outside + (0 if probs is None else index.shape[-1])
    return Operator(_expect_product, params, terms=terms, choose=_choose, draw=_draw_product)


def _integers(name: str, x: ArrayLike, ndim: int) -> AnyArray:
    x = as_array(name, x)
    if x.dtype.kind not in "iu" or x.ndim != ndim or x.size == 0:
        raise ValueError(f"{name} must be integers with {ndim} axes, got {x.dtype} {x.shape}")
    return wide_integers(x)


def _in_range(checks: Checks, name: str, x: AnyArray, size: int) -> AnyArray:
    checks.refuse(name, (x < 0) | (x >= size), x, f"is {{}}; it must be in [0, {size})", x.ndim)
    return x.clip(0, size - 1).astype(np.int32)


def _probabilities(checks: Checks, name: str, x: ArrayLike, ndim: int = 2) -> AnyArray:
    x = as_array(name, x)
    if x.ndim != ndim:
        raise ValueError(f"{name} must have {ndim} axes, got shape {x.shape}")
    dtype = float_type(x)
    return checks.within(name, widen(x, dtype), 0, 2, "a probability", ndim).astype(dtype)


def _flagged(checks: Checks, probs: AnyArray) -> AnyArray:
    """Carry a traced verdict to the model, whose check of the row sums will then fail."""
    return probs * namespace(checks.valid).where(checks.valid, 1, 2).astype(probs.dtype)


def _choose(params: dict, action: Array) -> dict:
    own = [name for name in ("index", "weights") if params.get(name) is not None]
    states = jnp.arange(len(action), dtype=np.int32)
    return params | {name: take(params[name], (states, action))[:, None] for name in own}


def _expect_shared(params: dict, value: Array) -> Array:
    if params["next_states"] is None:
        after = product(params["probs"], value)
    else:
        after = weighted_rows(params["next_states"], params["probs"], value[:, None])[:, 0]
    return take(materialised(after), params["index"])


def _draw_shared(params: dict, key: Array, state: Array, action: Array) -> Array:
    row, successors = params["index"][state, action], params["next_states"]
    options = params["probs"].shape[1] if successors is None else successors[row]
    return random.choice(key, options, p=params["probs"][row])


def _expect_product(params: dict, value: Array) -> Array:
    chain, index, weights = params["chain"], params["index"], params["weights"]
    after = materialised(product(value.reshape(-1, len(chain)), chain.T).ravel())
    if weights is None:
        return take(after, index)
    return Sparse(index, weights).expected_next_value(after[:, None])[..., 0]


def _draw_product(params: dict, key: Array, state: Array, action: Array) -> Array:
    chain, after = params["chain"], params["index"][state, action]
    first, second = random.split(key)
    if params["weights"] is not None:
        after = random.choice(first, after, p=params["weights"][state, action])
    outside = state % len(chain)
    return after - outside + random.choice(second, len(chain), p=chain[outside])
