"""A policy given by the user is checked, and turned into probabilities."""

import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike

from softdp._core.arrays import AnyArray, as_array, where
from softdp._core.checks import Checks, common_batch, shaped
from softdp._core.integers import wide_integers
from softdp._model.mdp import MDP, arrays_of


def probabilities(
    checks: Checks,
    policy: AnyArray,
    allowed: AnyArray,
    ended: AnyArray | None,
    dtype: np.dtype,
    core: int,
) -> AnyArray:
    """`[..., A]` probabilities, from those or from integer actions. One lane has `core` axes.

    Where `ended`, the policy is ignored and replaced by the first action.
    """
    actions = allowed.shape[-1]
    if jnp.issubdtype(policy.dtype, jnp.floating):
        policy = given = shaped("policy", policy, (actions,))
        common_batch(policy=policy.shape[:-1], model=allowed.shape[:-1])
        if ended is not None:
            first = (np.arange(actions) == 0).astype(policy.dtype)
            policy = where(ended[..., None], first, policy)
        policy = checks.distribution("policy", policy, dtype, core)
        forbidden = (policy > 0) & ~allowed
        checks.refuse("policy", forbidden, given, "is {}, but that action is forbidden", core)
    elif policy.dtype == bool:
        raise ValueError(
            "policy must hold probabilities (floats) or actions (integers), not booleans"
        )
    else:
        common_batch(policy=policy.shape, model=allowed.shape[:-1])
        policy = given = wide_integers(policy)
        if ended is not None:
            policy = where(ended, 0, policy)
        problem = f"is {{}}; actions are numbered 0 to {actions - 1}"
        checks.refuse("policy", (policy < 0) | (policy >= actions), given, problem, core - 1)
        policy = policy[..., None] == np.arange(actions)
        forbidden = (policy & ~allowed).any(-1)
        checks.refuse("policy", forbidden, given, "is {}, a forbidden action", core - 1)
    return policy.astype(dtype)


def checked_policy(mdp: MDP, policy: ArrayLike, timed: bool = True) -> tuple[AnyArray, AnyArray]:
    """`[..., S, A]` probabilities, and whether each lane's are valid.

    With a horizon and `timed`, the result is `[..., T or 1, S, A]`: the axis before the states, if
    the policy has one, is time.
    """
    model, checks = arrays_of(mdp), Checks()
    policy = as_array("policy", policy)
    floats = jnp.issubdtype(policy.dtype, jnp.floating)
    core = (mdp.num_states, mdp.num_actions)[: 1 + floats]
    try:
        policy = shaped("policy", policy, core)
    except ValueError as error:
        raise ValueError(f"{error}. Floats are probabilities, and integers are actions.") from None
    allowed = as_array("rewards", model.rewards) > -np.inf
    ended = None if model.terminal is None else as_array("terminal", model.terminal)
    if mdp.horizon is None or not timed:
        return probabilities(checks, policy, allowed, ended, mdp.dtype, 2), checks.valid
    if policy.ndim == len(core):
        policy = policy[None]
    if policy.shape[-len(core) - 1] not in (1, mdp.horizon):
        raise ValueError(
            f"with a horizon, the policy's axis before the states is time, and must have length "
            f"{mdp.horizon} or 1; got shape {policy.shape}"
        )
    if not model.timed:
        allowed, ended = allowed[..., None, :, :], None if ended is None else ended[..., None, :]
    return probabilities(checks, policy, allowed, ended, mdp.dtype, 3), checks.valid
