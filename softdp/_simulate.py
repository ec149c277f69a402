"""Sampling episodes from a model."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from softdp._arrays import Array, lenient, pad_rank, record
from softdp._batch import batch_of, broadcast_map, raise_rank
from softdp._checks import common_batch, count
from softdp._mdp import MDP, parts_of
from softdp._parts import Parts
from softdp._policies import checked_policy


@record
class Trajectory:
    """Sampled steps, each field `[..., steps]`.

    Once an episode has ended, `alive` is False, the reward is 0 and the state stays where it was.
    `rewards` are the model's expected rewards r(s, a), undiscounted.
    """

    states: Array
    actions: Array
    rewards: Array
    next_states: Array
    alive: Array
    done: Array  # this step ended the episode, so that nothing follows it


@lenient
def simulate(
    key: Array, mdp: MDP, policy: Any, steps: int, *, episodes: int | None = None
) -> Trajectory:
    """Sample an episode from `mdp.initial` for every lane, independently.

    Args:
        policy: as in `evaluate`. The rewards of a lane with traced, invalid input are NaN.
        steps: the length of the result. An episode also ends at the model's horizon.
        episodes: if given, this many episodes per lane, on an axis before the steps.
    """
    policy, valid = checked_policy(mdp, policy)
    if mdp.horizon is None:
        policy = policy[..., None, :, :]
    rank = len(common_batch(mdp=mdp.batch_shape, policy=policy.shape[:-3]))
    many = () if episodes is None else (count("episodes", episodes),)
    arrays = pad_rank(mdp.initial, rank + 1), pad_rank(policy, rank + 3), pad_rank(valid, rank)
    return _simulate(key, parts_of(mdp), *arrays, count("steps", steps), many)


@functools.partial(jax.jit, static_argnums=(5, 6))
def _simulate(
    key: Array, parts: Parts, initial: Array, policy: Array, valid: Array, steps: int, many: tuple
) -> Trajectory:
    rank = valid.ndim
    lanes = (raise_rank(parts, rank - parts.discount.ndim), initial, policy, valid)
    episode = functools.partial(_episode, steps)
    if many:
        episode = jax.vmap(episode, (0, None, None, None, None))  # type: ignore[assignment]
    return broadcast_map(episode, rank, jax.random.split(key, batch_of(lanes, rank) + many), *lanes)


def _episode(
    steps: int, key: Array, parts: Parts, initial: Array, policy: Array, valid: Array
) -> Trajectory:
    def draw(key: Array, probs: Array) -> Array:
        return jax.random.choice(key, len(probs), p=probs).astype(np.int32)

    def lives(state: Array, time: Array) -> Array:
        in_time = jnp.asarray(parts.horizon is None or time < parts.horizon)
        return in_time if parts.terminal is None else in_time & ~parts.terminal[state]

    def step(carry: tuple[Array, Array], time: Array) -> tuple[tuple[Array, Array], Trajectory]:
        state, alive = carry
        choose, move, end = jax.random.split(jax.random.fold_in(later, time), 3)
        action = draw(choose, policy[jnp.minimum(time, len(policy) - 1), state])
        reward = jnp.where(alive, parts.rewards[state, action], 0)
        reward = jnp.where(valid & parts.valid, reward, jnp.nan)
        goes_on = alive
        if parts.exit_prob is not None:
            goes_on &= ~jax.random.bernoulli(end, parts.exit_prob[state, action])
        after = jnp.where(goes_on, parts.kernel.sample(move, state, action).astype(np.int32), state)
        goes_on &= lives(after, time + 1)
        return (after, goes_on), Trajectory(state, action, reward, after, alive, alive & ~goes_on)

    first, later = jax.random.split(key)
    start = draw(first, initial)
    return lax.scan(step, (start, lives(start, 0)), jnp.arange(steps))[1]
