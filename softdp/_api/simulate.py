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
    """Sampled steps, each field `[..., steps]`.

    Once an episode has ended, `alive` is False, the reward is 0 and the state stays where it was.
    `rewards` are the model's expected rewards r(s, a), undiscounted. A step into a terminal state
    also gets γ times its `terminal_value`, so that the discounted sum estimates the value.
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
    """Sample an episode from `mdp.initial` for every lane, independently.

    Args:
        policy: as in `evaluate`. The rewards of a lane with traced, invalid input are NaN.
        steps: the length of the result. An episode also ends at the model's horizon.
        episodes: if given, this many episodes per lane, on an axis before the steps.

    Raises:
        TypeError: if it is differentiated in anything but the rewards.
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
