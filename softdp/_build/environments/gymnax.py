"""`from_gymnax` explores anything with the methods of a gymnax environment."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import Array
from numpy.typing import ArrayLike

from softdp._build.environments.build import MAX_STATES, checked_key, from_env
from softdp._build.environments.dependence import reach
from softdp._build.environments.dynamics import ACTION, state_layout, with_either_integer
from softdp._build.environments.result import Explored

CLOCKS = "state.time", "state['time']"


def from_gymnax(
    env: Any,
    params: Any,
    discount: ArrayLike,
    *,
    key: Array | None = None,
    identify: Callable[[Any], Any] | None = None,
    samples: int | None = None,
    max_states: int = MAX_STATES,
    time_limit: bool = False,
) -> Explored:
    """The model of a gymnax environment, from its `reset_env` and `step_env`.

    The model is over the environment's states, not its observations. The field `time` does not
    tell states apart, unless a reward, an ending or another field depends on it. Then it does,
    and episodes also end at `params.max_steps_in_episode`.

    Args:
        env: an environment with discrete actions, and without wrappers.
        params: its parameters, or None for its defaults.
        discount: `[...]`, in [0, 1].
        key: the PRNG key for all draws; by default `jax.random.key(0)`.
        identify: as in `from_env`. It replaces the treatment of `time`.
        samples, max_states: as in `from_env`.
        time_limit: take `params.max_steps_in_episode` as the horizon.

    Returns:
        An `Explored`, as from `from_env`.

    Raises:
        TooLargeError: beyond `max_states`. It names the fields that keep changing.
        ValueError: if the actions are not discrete, or the environment is wrapped.
    """
    if not (hasattr(env, "step_env") and hasattr(env, "reset_env")):
        raise TypeError(
            f"env must have step_env and reset_env, as gymnax.make gives it; got {env!r}"
        )
    if hasattr(env, "_env") and not hasattr(type(env), "step_env"):
        raise ValueError(
            f"the wrapper {type(env).__name__} may change rewards or actions, which step_env "
            "would not show. Pass the environment inside it."
        )
    if time_limit not in (True, False):
        raise ValueError(f"time_limit must be True or False, got {time_limit!r}")
    params = env.default_params if params is None else params
    key = jax.random.key(0) if key is None else checked_key(key)
    limit, actions = getattr(params, "max_steps_in_episode", None), _actions(env, params)
    if time_limit and limit is None:
        raise ValueError("time_limit is set, but params has no max_steps_in_episode")

    def reset(key: Array) -> Any:
        return env.reset_env(key, params)[1]

    @with_either_integer
    def step(key: Array, state: Any, action: Array) -> Any:
        return tuple(env.step_env(key, state, action, params)[1:4])

    layout, limited = state_layout(reset, step, key), False
    clock = [name in CLOCKS for name in layout.names]
    if identify is None and any(clock):
        place, program = clock.index(True), jax.make_jaxpr(step)(key, layout.example, ACTION)
        affected = reach(program, [False, *clock, False]).outputs
        if any(affected[:place] + affected[place + 1 :]):
            limited = limit is not None
        else:

            def identify(state: Any) -> Any:
                return [x for i, x in enumerate(jax.tree.leaves(state)) if i != place] or 0

    def limited_step(key: Array, state: Any, action: Array) -> Any:
        state, reward, done = step(key, state, action)
        return state, reward, (done != 0) | (jax.tree.leaves(state)[place] >= limit)

    return from_env(
        reset,
        limited_step if limited else step,
        actions,
        discount,
        key=key,
        identify=identify,
        samples=samples,
        max_states=max_states,
        horizon=limit if time_limit else None,
    )


def _actions(env: Any, params: Any) -> int:
    if not hasattr(env, "action_space"):
        return env.num_actions
    space = env.action_space(params)
    if np.ndim(getattr(space, "n", ())):
        raise ValueError(
            f"the actions of {type(env).__name__} must be Discrete, got {type(space).__name__}"
        )
    return space.n
