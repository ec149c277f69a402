"""`from_env` explores an environment, samples what is random in it, and assembles its model."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import Array
from numpy.typing import ArrayLike

from softdp._build.environments.dynamics import Dynamics
from softdp._build.environments.explorer import Explorer, Tried
from softdp._build.environments.merges import check_merges
from softdp._build.environments.result import Explored
from softdp._build.environments.sampler import Payments, Tally, draw_starts, draw_steps
from softdp._build.environments.table import Table
from softdp._build.environments.words import is_key
from softdp._build.outcomes import with_outcomes
from softdp._core.arrays import as_array, float_type
from softdp._core.checks import Checks, count
from softdp._model.validation import checked_discounts

MAX_STATES = 250_000  # an endless environment reaches this within seconds
SAMPLES = 2**10  # a probability then has a standard error of at most 0.016
START_SAMPLES = 2**16  # there is only one start distribution, so it can be drawn far more often


def from_env(
    reset: Callable[[Array], Any],
    step: Callable[[Array, Any, Array], tuple[Any, ArrayLike, ArrayLike]],
    num_actions: int,
    discount: ArrayLike,
    *,
    key: Array,
    identify: Callable[[Any], Any] | None = None,
    samples: int | None = None,
    max_states: int = MAX_STATES,
    horizon: int | None = None,
) -> Explored:
    """Build the model of a JAX environment, over the states that can be reached from its start.

    A step that is proved not to depend on its key is tried once, and every other one is sampled.
    The number of states is not known in advance, so this does not work under `jit`. See
    :doc:`/topics/environments`.

    Args:
        reset: A function `reset(key)` that returns a first state, which is any pytree of arrays.
        step: A function `step(key, state, action)` that returns `(state, reward, done)`, for one
            state and one integer action. The reward of the last step counts, and the state after
            it is ignored. A reward of −inf forbids the action.
        num_actions: A. The actions are 0 to A − 1.
        discount: `[...]`, in [0, 1].
        key: The PRNG key for all draws.
        identify: A function `identify(state)` that returns the part of a state that tells it from
            others, such as all but a clock. The first state found stands for all that share that
            part. By default the whole state counts.
        samples: How often to draw each random pair of a state and an action, by default 1,024
            times. A random `reset` is drawn as often, and at least 65,536 times.
        max_states: The most states to accept.
        horizon: The number of decisions, if it is finite.

    Returns:
        An `Explored`, which holds the model and the way from the environment's states to its own.

    Raises:
        TooLargeError: If there are more than `max_states` states. It names the fields that keep
            changing.
        ValueError: If `step` returns something else, or if `identify` merges states that act
            differently or are too many to compare.

    Example:
        >>> import jax, softdp
        >>> def step(key, cell, action):  # stay or go on, until cell 3 ends the episode
        ...     return cell + action, -1.0, cell + action == 3
        >>> model = softdp.from_env(lambda key: 0, step, 2, 0.9, key=jax.random.key(0))
        >>> print(model.states, model.exact, model.mdp.exit_prob[:, 1])
        [0 1 2] True [0. 0. 1.]
    """
    for name, function in (("reset", reset), ("step", step), ("identify", identify)):
        if not callable(function) and (function is not None or name != "identify"):
            raise TypeError(f"{name} must be a function, got {type(function).__name__}")
    actions, max_states = count("num_actions", num_actions), count("max_states", max_states)
    samples = SAMPLES if samples is None else count("samples", samples, least=2)
    horizon = None if horizon is None else count("horizon", horizon)
    checked_discounts(Checks(), {"discount": as_array("discount", discount)}, float_type())
    dynamics = Dynamics(reset, step, identify, checked_key(key))

    explorer = Explorer(dynamics, actions, max_states, key)
    starts, exact_start = draw_starts(explorer, max(samples, START_SAMPLES))
    certain, random, payments = _outcomes(explorer, samples)
    rows, every = explorer.rows, _joined([certain, random])  # the check may find more states
    if dynamics.hides_something:
        check_merges(explorer, len(starts), samples, max_states)

    size, width = len(rows), dynamics.encoding.identity.width
    initial = np.bincount(starts, minlength=size) / len(starts)
    mdp = every.model((size, actions), discount, initial=initial, horizon=horizon)
    mdp = with_outcomes(mdp, payments.kept((size, actions)))
    states, table = dynamics.encoding.unpack(rows), Table.holding(rows[:, :width], width, size)
    return Explored(
        mdp,
        jax.device_put(states),
        jax.device_put(table),
        every if len(random.pair) else random,  # an exact model is never resampled
        dynamics.encoding,
        exact_steps=not len(random.pair),
        exact_start=exact_start,
        samples=samples,
        start_samples=len(starts),
    )


def checked_key(key: Any) -> Array:
    """One concrete PRNG key, typed or raw."""
    if isinstance(key, jax.core.Tracer):
        raise ValueError("key is traced, but the number of states is not known inside jit or vmap")
    if not hasattr(key, "dtype") or not (
        key.ndim == 0 if is_key(key) else key.ndim == 1 and key.dtype == np.uint32
    ):
        raise ValueError(f"key must be one PRNG key, such as jax.random.key(0), got {key!r}")
    return key


def _outcomes(explorer: Explorer, samples: int) -> tuple[Tally, Tally, Payments]:
    """The outcomes of the certain pairs and of the random ones, and the rewards of them all.

    One draw of each pair finds most states, so an endless environment is refused before much has
    been sampled. Sampling may then find more.
    """
    certain, payments = list[Tally](), Payments()
    random = [Tally(*[np.zeros(0, int)] * 2, *[np.zeros(0)] * 3)]
    while parts := explorer.expand():
        tried = Tried(*map(np.concatenate, zip(*parts, strict=True)))
        pairs, sure = np.arange(explorer.tried - len(tried.reward), explorer.tried), tried.certain
        ones = np.ones(sure.sum())
        certain.append(
            Tally(pairs[sure], tried.successor[sure], ones, tried.reward[sure], 0 * ones)
        )
        payments.add(pairs[sure], tried.successor[sure], ones, tried.reward[sure])
        random.extend(draw_steps(explorer, pairs[~sure], samples, payments))
    return _joined(certain), _joined(random), payments


def _joined(tallies: list[Tally]) -> Tally:
    return jax.tree.map(lambda *parts: np.concatenate(parts), *tallies)
