"""`from_gymnasium` reads a model from the table that a Gymnasium environment publishes."""

from collections.abc import Mapping
from types import ModuleType
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from softdp._build.assembly import from_outcomes
from softdp._core.integers import wide_integers
from softdp._model.mdp import MDP


def from_gymnasium(
    env: Any, discount: ArrayLike, *, time_limit: bool = False, **options: Any
) -> MDP:
    """Build the model of a Gymnasium environment that publishes its transition table, `P`.

    FrozenLake, CliffWalking and Taxi do so. The chance that a step ends the episode becomes
    `exit_prob`, and a state whose every action ends it with no reward is terminal. The start
    distribution is the environment's own, if it publishes one. Taxi's action mask is only advice,
    so it is not applied.

    States and actions are numbered from 0. If a `Discrete` space starts elsewhere, its own numbers
    become the model's names. The transitions are stored as `from_arrays` stores them.

    Args:
        env: An environment or its id. Wrappers that only check, record, render or limit the time
            are accepted. Any other could change what happens, so it is refused; to ignore it,
            pass `env.unwrapped`.
        discount: `[...]`, in [0, 1].
        time_limit: If True, the environment's `max_episode_steps` becomes the horizon. By default
            the model has no time limit, just as an agent that bootstraps on truncation has none.
        **options: Further arguments of `MDP`, except `exit_prob`, which the environment sets.

    Returns:
        The `MDP`.

    Raises:
        ImportError: If Gymnasium is not installed.
        ValueError: If the environment has no table, a space that is not `Discrete`, or a wrapper
            or an option that the table does not show.

    Example:
        >>> import softdp
        >>> lake = softdp.from_gymnasium("FrozenLake-v1", 0.99, time_limit=True)
        >>> print(lake.num_states, lake.num_actions, lake.horizon)
        16 4 100
        >>> lake.terminal.nonzero()[0].tolist()  # the holes and the goal
        [5, 7, 11, 12, 15]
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


def _unwrap(env: Any, wrappers: ModuleType) -> tuple[Any, int | None]:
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


def _elements(core: Any, name: str) -> range:
    """The integers in one of an environment's spaces."""
    space = getattr(core, name)
    if np.ndim(getattr(space, "n", ())):
        raise ValueError(f"the {name} of {type(core).__name__} must be Discrete, got {space}")
    start = int(getattr(space, "start", 0))
    return range(start, start + int(space.n))


def _listed(core: Any, state: int, action: int) -> list[tuple[float, int, float, bool]]:
    """The (probability, successor, reward, done) of each outcome of one action."""
    try:
        return core.P[state][action]
    except LookupError:
        raise ValueError(f"the table of {type(core).__name__} lacks P[{state}][{action}]") from None
