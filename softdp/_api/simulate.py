"""`simulate` samples episodes from a model."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from numpy.typing import ArrayLike

from softdp._backend.batching import batch_of, broadcast_map, raise_rank
from softdp._core.arrays import lenient, pad_rank
from softdp._core.checks import common_batch, count
from softdp._core.derivatives import refuse_derivative
from softdp._core.records import record
from softdp._model.arrays import ModelArrays
from softdp._model.mdp import MDP, arrays_of
from softdp._model.policies import checked_policy

NO_DERIVATIVE = (
    "simulate is not differentiable in the policy, the transitions or the start: it draws discrete "
    "samples. Differentiate evaluate or occupancy instead, or pass those through "
    "jax.lax.stop_gradient."
)


@record
class Trajectory:
    """The result of `simulate`. Each field has shape `[..., steps]`, or `[..., episodes, steps]`.

    Attributes:
        states: The state before each step. Once the episode has ended, it stays where it was.
        actions: The action taken there.
        rewards: The model's expected reward r(s, a), undiscounted, and 0 after the end. A step into
            a terminal state also gets γ times its `terminal_value`. A horizon's `final_value` is no
            reward, and is left out.
        next_states: The state after each step.
        alive: Whether the step belongs to the episode.
        done: Whether the step ended the episode.

    Example:
        >>> import jax
        >>> import softdp
        >>> forest = softdp.problems.forest().replace(horizon=2)
        >>> walk = softdp.simulate(jax.random.key(0), forest, [0, 0, 0], steps=3)
        >>> print(walk.alive, walk.done)
        [ True  True False] [False  True False]
    """

    states: Array
    actions: Array
    rewards: Array
    next_states: Array
    alive: Array
    done: Array  # this step ended the episode, so that nothing follows it


@lenient
def simulate(
    key: Array, mdp: MDP, policy: ArrayLike, steps: int, *, episodes: int | None = None
) -> Trajectory:
    """Sample episodes of a policy from `mdp.initial`, independently in every lane.

    Args:
        key: A JAX random key.
        mdp: The model, or a batch of models. An `Operator` needs its `draw`.
        policy: `[..., S, A]` probabilities, or `[..., S]` integer actions. With a horizon, the axis
            before the states, if there is one, is time.
        steps: The length of the result. An episode also ends at the model's horizon.
        episodes: If given, there are this many episodes in each lane, on an axis before the steps.

    Returns:
        A `Trajectory`.

    Raises:
        ValueError: If the input is bad. Under `jit`, that lane's rewards are NaN instead.
        TypeError: If it is differentiated in anything but the rewards.

    Example:
        >>> import jax
        >>> import softdp
        >>> forest = softdp.problems.forest(fire=0.0).replace(initial=[1, 0, 0])
        >>> walk = softdp.simulate(jax.random.key(0), forest, [0, 0, 1], steps=5)
        >>> print(walk.states, walk.rewards)
        [0 1 2 0 1] [0. 0. 2. 0. 0.]
    """
    model = arrays_of(mdp)
    policy, valid = checked_policy(mdp, policy)
    drawn = policy, model.kernel, model.exit_prob, mdp.initial
    policy, kernel, exit_prob, initial = refuse_derivative(drawn, NO_DERIVATIVE)
    model = dataclasses.replace(model, kernel=kernel, exit_prob=exit_prob)
    if mdp.horizon is None:
        policy = policy[..., None, :, :]
    rank = len(common_batch(mdp=mdp.batch_shape, policy=policy.shape[:-3]))
    many = () if episodes is None else (count("episodes", episodes),)
    arrays = pad_rank(initial, rank + 1), pad_rank(policy, rank + 3), pad_rank(valid, rank)
    return _simulate(key, model, *arrays, count("steps", steps), many)


@functools.partial(jax.jit, static_argnums=(5, 6))
def _simulate(
    key: Array,
    model: ModelArrays,
    initial: Array,
    policy: Array,
    valid: Array,
    steps: int,
    many: tuple,
) -> Trajectory:
    rank = valid.ndim
    lanes = (raise_rank(model, rank - model.rank), initial, policy, valid)
    episode = functools.partial(_episode, steps)
    if many:
        episode = jax.vmap(episode, (0, None, None, None, None))  # type: ignore[assignment]
    return broadcast_map(episode, rank, jax.random.split(key, batch_of(lanes, rank) + many), *lanes)


def _episode(
    steps: int, key: Array, steady: ModelArrays, initial: Array, policy: Array, valid: Array
) -> Trajectory:
    model = steady.at(0)

    def draw(key: Array, probs: Array) -> Array:
        return jax.random.choice(key, len(probs), p=probs).astype(np.int32)

    def lives(state: Array, time: Array | int) -> Array:
        in_time = jnp.asarray(model.horizon is None or time < model.horizon)
        return in_time if model.terminal is None else in_time & ~model.terminal[state]

    def step(carry: tuple[Array, Array], time: Array) -> tuple[tuple[Array, Array], Trajectory]:
        (state, alive), model = carry, steady.at(time)
        choose, move, end = jax.random.split(jax.random.fold_in(later, time), 3)
        action = draw(choose, policy[jnp.minimum(time, len(policy) - 1), state])
        reward = jnp.where(alive, model.rewards[state, action], 0)
        reward = jnp.where(valid & model.valid, reward, jnp.nan)
        goes_on = alive
        if model.exit_prob is not None:
            goes_on &= ~jax.random.bernoulli(end, model.exit_prob[state, action])
        after = jnp.where(goes_on, model.kernel.sample(move, state, action).astype(np.int32), state)
        if model.terminal_value is not None:
            discount = (
                model.discount if model.state_discount is None else model.state_discount[state]
            )
            reward += jnp.where(goes_on, discount * model.terminal_value[after], 0)
        goes_on &= lives(after, time + 1)
        return (after, goes_on), Trajectory(state, action, reward, after, alive, alive & ~goes_on)

    first, later = jax.random.split(key)
    start = draw(first, initial)
    return lax.scan(step, (start, lives(start, 0)), jnp.arange(steps))[1]
