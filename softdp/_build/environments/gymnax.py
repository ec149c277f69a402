"""`from_gymnax` explores anything with the methods of a gymnax environment."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import ArrayLike

from softdp._build.environments.build import MAX_STATES, checked_key, from_env
from softdp._build.environments.dependence import reach, thresholds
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
    """Build the model of a gymnax environment, from its `reset_env` and `step_env`.

    The model is over the environment's states, not its observations. The field `time` tells
    states apart only if a reward, another field or an ending other than the time limit depends on
    it. Where it does, episodes also end at `params.max_steps_in_episode`. Otherwise the model has
    no time limit, even if `step_env` applies one, just as an agent that bootstraps on truncation
    has none. Set `time_limit` to have it.

    Args:
        env: An environment with discrete actions, and without wrappers.
        params: Its parameters, or None for its defaults.
        discount: `[...]`, in [0, 1].
        key: The PRNG key for all draws, by default `jax.random.key(0)`.
        identify: As in `from_env`. If given, it decides whether `time` tells states apart.
        samples: As in `from_env`.
        max_states: As in `from_env`.
        time_limit: If True, `params.max_steps_in_episode` becomes the horizon.

    Returns:
        An `Explored`, as from `from_env`.

    Raises:
        TooLargeError: If there are more than `max_states` states.
        ValueError: If the actions are not discrete, the environment is wrapped, or `from_env`
            refuses it.

    Example:
        Any object with gymnax's methods will do. With gymnax itself, the call is
        `softdp.from_gymnax(*gymnax.make("FourRooms-misc"), 0.99)`.

        >>> import softdp
        >>> class Switch:  # the action sets it, and it pays 1 while it is on
        ...     num_actions, default_params = 2, None
        ...     def reset_env(self, key, params): return None, {"on": 0, "time": 0}
        ...     def step_env(self, key, state, action, params):
        ...         return None, {"on": action, "time": state["time"] + 1}, state["on"], False, {}
        >>> softdp.from_gymnax(Switch(), None, 0.9).states["on"].tolist()
        [0, 1]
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

    def limited_step(key: Array, state: Any, action: Array) -> Any:
        state, reward, done = step(key, state, action)
        return state, reward, (done != 0) | (jax.tree.leaves(state)[place] >= limit)

    def timeless_step(key: Array, state: Any, action: Array) -> Any:
        state, reward, done = step(key, _zeroed(place, state), action)
        return _zeroed(place, state), reward, done

    layout, chosen = state_layout(reset, step, key), step
    clock = [name in CLOCKS for name in layout.names]
    if any(clock):
        place = clock.index(True)
        idle = _only_cuts_off(step, key, layout.example, clock, limit)
        if identify is not None:
            counts = any(reach(jax.make_jaxpr(identify)(layout.example), clock).outputs)
        else:
            counts, identify = not idle, functools.partial(_all_but, place) if idle else None
        if counts and limit is not None:
            chosen = limited_step
        elif idle and not counts:
            chosen = timeless_step

    return from_env(
        reset,
        chosen,
        actions,
        discount,
        key=key,
        identify=identify,
        samples=samples,
        max_states=max_states,
        horizon=limit if time_limit else None,
    )


def _only_cuts_off(
    step: Callable, key: Array, state: Any, clock: list[bool], limit: float | None
) -> bool:
    """Whether a step uses the clock for nothing but to end the episode at the time limit."""
    with jax.disable_jit():  # so that a comparison inside a jitted method is seen too
        program = jax.make_jaxpr(lambda *arguments: step(*arguments))(key, state, ACTION)
    place, inputs = clock.index(True), [False, *clock, False]
    # The clock is compared before or after it moves. An ending at the first step is the task's own.
    cuts = [
        test
        for test, time in thresholds(program, 1 + place)
        if limit is not None and max(limit - 1, 1) <= time <= limit
    ]
    # A field may record `done`, because the state after an ending does not count.
    fields = reach(program, inputs, program.jaxpr.outvars[-1:]).outputs[: len(clock)]
    reward, done = reach(program, inputs).outputs[-2], reach(program, inputs, cuts).outputs[-1]
    return not any([*fields[:place], *fields[place + 1 :], reward, done])


def _zeroed(place: int, state: Any) -> Any:
    """A state with 0 in this leaf."""
    leaves, tree = jax.tree.flatten(state)
    leaves[place] = jnp.zeros_like(leaves[place])
    return jax.tree.unflatten(tree, leaves)


def _all_but(place: int, state: Any) -> Any:
    """The leaves of a state without this one, or a constant if it has no other."""
    return [x for i, x in enumerate(jax.tree.leaves(state)) if i != place] or 0


def _actions(env: Any, params: Any) -> int:
    if not hasattr(env, "action_space"):
        return env.num_actions
    space = env.action_space(params)
    if np.ndim(getattr(space, "n", ())):
        raise ValueError(
            f"the actions of {type(env).__name__} must be Discrete, got {type(space).__name__}"
        )
    return space.n
