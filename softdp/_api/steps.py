"""These are the single steps of dynamic programming, for use inside other algorithms."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import ArrayLike

from softdp._api.options import Alpha, Options, checked_regulariser, lane_options, task
from softdp._core.arrays import AnyArray, as_array, float_type, lenient, namespace, pad_rank, widen
from softdp._core.checks import Checks, common_batch, shaped
from softdp._core.derivatives import spoil
from softdp._model.arrays import ModelArrays
from softdp._model.mdp import MDP, arrays_of
from softdp._model.policies import checked_policy, probabilities
from softdp._regularisers.base import Regulariser
from softdp._regularisers.maximiser import Maximiser
from softdp._regularisers.shannon import SHANNON
from softdp._solvers.bellman import BellmanOperator


@lenient
def soft_value(
    q: ArrayLike,
    alpha: ArrayLike,
    *,
    policy: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    regulariser: Regulariser = SHANNON,
) -> Array:
    """Take the soft maximum α log Σ w exp(q/α) over the last axis, which is the maximum at α = 0.

    Args:
        q: `[..., A]`, any array with the actions last, such as a network's output. −inf forbids an
            action.
        alpha: `[...]` temperatures ≥ 0.
        policy: `[..., A]` probabilities, or `[...]` integer actions. If given, the result is that
            policy's own value, Σ π (q − α log(π/w)).
        weights: The weights w ≥ 0, which broadcast to `q`. 0 forbids an action.
        regulariser: The bonus that α multiplies, as in `solve`.

    Returns:
        `[...]` values.

    Raises:
        ValueError: If the input is bad. Under `jit`, that result is NaN instead.

    Example:
        >>> import softdp
        >>> hard, soft = softdp.soft_value([1.0, 1.0], alpha=[0.0, 1.0])
        >>> print(f"{hard:.3f} {soft:.3f}")
        1.000 1.693
    """
    checks = Checks()
    q, alpha, log_weights = _checked(checks, q, alpha, weights)
    if policy is not None:
        allowed = q != -np.inf
        policy = probabilities(checks, as_array("policy", policy), allowed, None, q.dtype, 1)
    maximiser = checked_regulariser(regulariser, q.shape[-1], q.dtype, log_weights)
    return _value(maximiser, q, alpha, log_weights, policy, checks.valid)


@lenient
def soft_policy(
    q: ArrayLike,
    alpha: ArrayLike,
    *,
    weights: ArrayLike | None = None,
    regulariser: Regulariser = SHANNON,
) -> Array:
    """Find the policy w exp((q − V)/α) that attains `soft_value`.

    Args:
        q: `[..., A]`, any array with the actions last, such as a network's output. −inf forbids an
            action.
        alpha: `[...]` temperatures ≥ 0.
        weights: The weights w ≥ 0, which broadcast to `q`. 0 forbids an action.
        regulariser: The bonus that α multiplies, as in `solve`.

    Returns:
        `[..., A]` probabilities. At α = 0 they are split over the actions that tie.

    Raises:
        ValueError: If the input is bad. Under `jit`, that result is NaN instead.

    Example:
        >>> import softdp
        >>> print(softdp.soft_policy([1.0, 1.0, 0.0], alpha=0.0))
        [0.5 0.5 0. ]
    """
    checks = Checks()
    q, alpha, log_weights = _checked(checks, q, alpha, weights)
    maximiser = checked_regulariser(regulariser, q.shape[-1], q.dtype, log_weights)
    return _policy(maximiser, q, alpha, log_weights, checks.valid)


@lenient
def q_values(mdp: MDP, value: ArrayLike) -> Array:
    """Look one step ahead: Q = r + γ Σ P V.

    Args:
        mdp: The model, or a batch of models. If it is `PerStep`, pass `mdp.at_step(t)`.
        value: `[..., S]`, the values of the next states.

    Returns:
        `[..., S, A]` action values. They are −inf where an action is forbidden, and the
        `terminal_value` in a terminal state.

    Example:
        >>> import softdp
        >>> print(softdp.q_values(softdp.problems.forest(), [0.0, 0.0, 10.0])[2].round(1))
        [12.1  2. ]
    """
    value = shaped("value", value, (arrays_of(mdp).rewards.shape[-2],))
    return _q_values(arrays_of(mdp), value, lane_options(mdp, 0.0, value=value.shape[:-1]))


@lenient
def backup(
    mdp: MDP,
    value: ArrayLike,
    alpha: Alpha,
    *,
    policy: ArrayLike | None = None,
    regulariser: Regulariser = SHANNON,
) -> Array:
    """Apply one Bellman backup: the `soft_value` of the `q_values`.

    Args:
        mdp: The model, or a batch of models. If it is `PerStep`, pass `mdp.at_step(t)`.
        value: `[..., S]`, the values of the next states.
        alpha: `[...]` temperatures ≥ 0, as in `solve`.
        policy: `[..., S, A]` probabilities, or `[..., S]` integer actions. If given, the backup is
            that policy's, and not the optimal one.
        regulariser: The bonus that α multiplies, as in `solve`.

    Returns:
        `[..., S]` values.

    Raises:
        ValueError: If the input is bad. Under `jit`, that lane is NaN instead.

    Example:
        >>> import softdp
        >>> print(softdp.backup(softdp.problems.forest(), [0.0, 0.0, 0.0], alpha=0.0))
        [0. 1. 4.]
    """
    value = shaped("value", value, (arrays_of(mdp).rewards.shape[-2],))
    batches, valid = {"value": value.shape[:-1]}, Checks().valid
    if policy is not None:
        policy, valid = checked_policy(mdp, policy, timed=False)
        batches["policy"] = policy.shape[:-2]
    options = lane_options(mdp, alpha, regulariser=regulariser, **batches)
    return _backup(arrays_of(mdp), value, options._replace(valid=options.valid & valid), policy)


def _checked(
    checks: Checks, q: ArrayLike, alpha: ArrayLike, weights: ArrayLike | None
) -> tuple[AnyArray, AnyArray, AnyArray | None]:
    q = as_array("q", q)
    if q.ndim == 0 or q.shape[-1] == 0:
        raise ValueError(f"q must have shape [..., A] with at least one action, got {q.shape}")
    dtype = float_type(q)
    q, alpha = q.astype(dtype), checks.alpha(alpha, dtype).astype(dtype)
    common_batch(q=q.shape[:-1], alpha=alpha.shape)
    if weights is None:
        return q, alpha, None
    weights = widen(as_array("weights", weights), dtype)
    weights = pad_rank(weights, max(weights.ndim, 1))
    common_batch(q=q.shape, weights=weights.shape)
    weights = checks.within(
        "weights", weights, 0, np.finfo(weights.dtype).max, "finite and >= 0", 1
    )
    xp = namespace(weights)
    log_weights = xp.log(xp.where(weights > 0, weights, 1)).astype(dtype)
    return jnp.where(weights > 0, q, -jnp.inf), alpha, log_weights


def _broadcast(q: Array, alpha: Array, *others: Array | None) -> tuple[Array, Array]:
    shapes = [x.shape for x in others if x is not None]
    shape = jnp.broadcast_shapes(q.shape, (*alpha.shape, 1), *shapes)
    return jnp.broadcast_to(q, shape), alpha[..., None]


@jax.jit
def _value(
    regulariser: Maximiser,
    q: Array,
    alpha: Array,
    log_weights: Array | None,
    policy: Array | None,
    valid: Array,
) -> Array:
    q, alpha = _broadcast(q, alpha, log_weights, policy)
    if policy is None:
        nothing = (q == -jnp.inf).all(-1)
        value = regulariser.value(
            jnp.where(nothing[..., None], 0, q), alpha, log_weights, q.ndim - 1
        )
        value = jnp.where(nothing, -jnp.inf, value)
    else:
        policy = jnp.broadcast_to(policy, q.shape)
        value = regulariser.policy_value(policy, q, alpha, log_weights, q.ndim - 1)
    return spoil(value, jnp.broadcast_to(~valid, value.shape))


@jax.jit
def _policy(
    regulariser: Maximiser, q: Array, alpha: Array, log_weights: Array | None, valid: Array
) -> Array:
    q, alpha = _broadcast(q, alpha, log_weights)
    policy = regulariser.policy(q, alpha, log_weights, q.ndim - 1)
    return spoil(policy, jnp.broadcast_to(~valid, q.shape[:-1]))


def blank_terminal(q: Array, terminal: Array | None, value: Array | None = None) -> Array:
    """`[..., S, A]` numbers, with their `[..., S]` value, or 0, in the terminal states."""
    if terminal is None:
        return q
    return jnp.where(terminal[..., None], 0 if value is None else value[..., None], q)


def _prepared(
    model: ModelArrays, value: Array, options: Options
) -> tuple[BellmanOperator, Array, Array]:
    """The operator, which lanes are valid, and Q before terminal states are blanked."""
    operator, settings = task(model, options)
    if operator.later is not None:
        raise ValueError("one step needs arguments that are not PerStep; see MDP.at_step")
    value = pad_rank(value.astype(model.rewards.dtype), operator.alpha.ndim + 1)
    return operator, settings.valid, operator.by_lane(BellmanOperator.action_values, value)


@jax.jit
def _q_values(model: ModelArrays, value: Array, options: Options) -> Array:
    operator, valid, q = _prepared(model, value, options)
    return spoil(blank_terminal(q, operator.terminal, q[..., 0]), ~valid)


@jax.jit
def _backup(model: ModelArrays, value: Array, options: Options, policy: Array | None) -> Array:
    operator, valid, q = _prepared(model, value, options)
    return _value(
        options.regulariser,
        q,
        operator.batch_temperature()[..., 0],
        operator.log_weights,
        policy,
        valid[..., None],
    )
