"""`successor_features` gives the discounted sums of many features under one policy."""

import dataclasses
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import ArrayLike

from softdp._api.evaluate import under_policy
from softdp._api.options import Options, policy_options, task
from softdp._api.steps import blank_terminal
from softdp._backend.batching import batch_of, raise_rank
from softdp._core.arrays import AnyArray, as_array, lenient, pad_rank, widen
from softdp._core.checks import Checks, common_batch
from softdp._core.derivatives import repair
from softdp._core.markers import unmarked
from softdp._core.memory import require_memory
from softdp._core.records import record
from softdp._core.status import CONVERGED, PRECISION_LIMIT
from softdp._model.arrays import ModelArrays
from softdp._model.mdp import MDP, arrays_of
from softdp._model.results import Certified, report


@record
class SuccessorFeatures(Certified):
    """The result of `successor_features`. With a horizon, a time axis precedes the state axis.

    For the rewards `features @ w`, the policy's V is `value @ w`, and the Q of its allowed actions
    is `q @ w`. `error_bound`, `iterations`, `status` and `converged` are as in a `Solution`, for
    the worst feature.

    Attributes:
        value: `[..., S, D]`, the sums from each state. They are 0 in terminal states.
        q: `[..., S, A, D]`, the sums from each state and action. They are 0 in terminal states and
            for forbidden actions, so apply `mdp.action_mask` before you take a maximum.

    Example:
        >>> import numpy as np
        >>> import softdp
        >>> psi = softdp.successor_features(softdp.problems.forest(), [0, 0, 0], np.eye(3))
        >>> print((psi.value @ np.array([0.0, 0.0, 4.0])).round(1))
        [26.2 29.5 33.5]
    """

    value: Array
    q: Array


@lenient
def successor_features(
    mdp: MDP,
    policy: ArrayLike,
    features: ArrayLike,
    *,
    tol: ArrayLike | None = None,
    max_iter: ArrayLike | None = None,
    strict: bool = True,
) -> SuccessorFeatures:
    """Find the expected discounted sums ψ = E Σₜ γᵗ φ(sₜ, aₜ) of D features under a policy.

    The features share one factorisation of I − γP_π, unless iterating on each is cheaper. The
    model's rewards only say what is forbidden. Nothing is collected in a terminal state or after
    the horizon.

    Args:
        mdp: The model, or a batch of models.
        policy: `[..., S, A]` probabilities, or `[..., S]` integer actions. With a horizon, the axis
            before the states, if there is one, is time.
        features: `[..., S, A, D]`. Features of the state alone are `[S, D]`, or `[..., S, 1, D]` in
            a batch. Those of terminal states and forbidden actions are ignored.
        tol: `[...]`, the largest `error_bound` to accept. By default, each feature is accurate to
            its own scale.
        max_iter: `[...]`, the most backups for a feature.
        strict: If False, a lane that did not converge gives its last result, as in `solve`.

    Returns:
        A `SuccessorFeatures` with `value` of shape `[..., S, D]` and `q` of shape `[..., S, A, D]`.

    Raises:
        ValueError: If the input is bad. Under `jit`, the lane is `INVALID` and NaN instead.
        ConvergenceError: If a lane fails. Under `jit`, read the lane's `status` instead.

    Example:
        The identity matrix gives the successor representation: the discounted visits to each state.

        >>> import numpy as np
        >>> import softdp
        >>> psi = softdp.successor_features(softdp.problems.forest(), [0, 0, 0], np.eye(3))
        >>> print(psi.value[0].round(1))
        [1.9 1.5 6.6]
    """
    model, checks = arrays_of(mdp), Checks()
    features = _checked(checks, mdp, features)
    batches = {"features": features.shape[:-3]}
    policy, options = policy_options(mdp, policy, 0.0, tol=tol, max_iter=max_iter, **batches)  # type: ignore[arg-type]
    options, rank = options._replace(valid=options.valid & checks.valid), options.alpha.ndim
    features = pad_rank(features, rank + 3)

    batch = np.broadcast_shapes(mdp.batch_shape, batch_of((policy, features, options), rank))
    sums = math.prod(batch) * (mdp.horizon or 1) * mdp.num_states * features.shape[-1]
    require_memory(
        sums * (1 + mdp.num_actions) * mdp.dtype.itemsize,
        f"the result, for {features.shape[-1]:,} features of {mdp.num_states:,} states,",
        "Pass fewer features at a time.",
    )
    result = _successors(model, policy, features, options)
    return report(result, ("value", "q"), strict, model, tol is not None)


def _checked(checks: Checks, mdp: MDP, features: ArrayLike) -> AnyArray:
    """`[..., S, A or 1, D]` finite features."""
    given, states, actions = as_array("features", features), mdp.num_states, mdp.num_actions
    per_state = given.ndim == 2
    shape = (len(given), 1, given.shape[1]) if per_state else given.shape
    if shape[-3:-1] not in ((states, actions), (states, 1)) or shape[-1] == 0:
        raise ValueError(
            f"features must have shape [..., {states}, {actions}, D] with D >= 1, got "
            f"{given.shape}. Features of the state alone are [{states}, D], or "
            f"[..., {states}, 1, D] in a batch."
        )
    common_batch(mdp=mdp.batch_shape, features=shape[:-3])
    bad = ~(abs(given) <= np.finfo(mdp.dtype).max)
    if isinstance(bad, jax.Array) or bad.any():
        live = ~as_array("terminal", mdp.terminal)[..., None]
        if not per_state:
            mask, by_step, _ = unmarked(mdp.action_mask)
            mask = as_array("action_mask", mask.any(-3) if by_step else mask)
            allowed = True if shape[-2] == 1 else mask
            live = (live & allowed)[..., None]
        problem = f"is {{}}; it must be finite in {mdp.dtype}"
        checks.refuse("features", bad & live, given, problem, 3 - per_state)
        given = repair(widen(given, mdp.dtype), bad, 0.0)
    return given.reshape(shape).astype(mdp.dtype, copy=False)


@jax.jit
def _successors(
    model: ModelArrays, policy: Array, features: Array, options: Options
) -> SuccessorFeatures:
    # Each feature is the reward of one lane, on a new first axis.
    model = raise_rank(model, 1 + options.alpha.ndim - model.rank)
    allowed, terminal = model.rewards > -jnp.inf, model.terminal
    features = jnp.moveaxis(features[..., None, :, :, :] if model.timed else features, -1, 0)
    rewards = jnp.where(allowed, blank_terminal(features, terminal), -jnp.inf)
    model = dataclasses.replace(
        model, rewards=rewards, final_value=None, terminal_value=None, log_weights=None
    )
    result, q = under_policy(model, *task(model, raise_rank(options, 1)), policy[None])

    used = allowed if terminal is None else allowed & ~terminal[..., None]
    q = jnp.where(used if model.horizon is None or model.timed else used[..., None, :, :], q, 0)
    value, q = (jnp.moveaxis(x, 0, -1) for x in (result.value, q))
    # A feature that only missed `tol` must not hide one that has no answer.
    failed = jnp.where(result.status == PRECISION_LIMIT, CONVERGED, result.status).max(0)
    status = jnp.where(failed == CONVERGED, result.status.max(0), failed)
    looping = (
        None
        if result.resting is None
        else (result.resting & (result.value == jnp.inf)).any(0).argmax(-1)
    )
    certified = result.error_bound.max(0), result.iterations.max(0), status
    return SuccessorFeatures(*certified, value, q, _loop_state=looping)
