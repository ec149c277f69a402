"""The baselines are value iteration in one `lax.while_loop`, written plainly and expertly."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array


def backup(transitions: Array | tuple[Array, Array], rewards: Array, discount: float) -> Callable:
    """`f(value, alpha)` for a dense array or (next_states, probs). `alpha=None` takes the max."""

    def apply(value: Array, alpha: Array | None) -> Array:
        if isinstance(transitions, tuple):
            ahead = jnp.sum(value[transitions[0]] * transitions[1], axis=-1)
        else:
            ahead = jnp.dot(transitions, value, precision="highest")
        q = rewards + discount * ahead
        return jnp.max(q, axis=1) if alpha is None else jax.nn.logsumexp(q / alpha, axis=1) * alpha

    return apply


def solve(
    transitions: Array | tuple[Array, Array],
    rewards: Array,
    discount: float,
    alpha: Array | None,
    tol: float,
) -> Array:
    """Values within `tol`. Put it under `jax.jit` and `jax.vmap`."""
    step = backup(transitions, rewards, discount)

    def sweep(state: tuple[Array, Array]) -> tuple[Array, Array]:
        new = step(state[0], alpha)
        return new, jnp.max(jnp.abs(new - state[0]))

    def unsettled(state: tuple[Array, Array]) -> Array:
        return state[1] * discount > tol * (1 - discount)

    zeros = jnp.zeros_like(rewards[:, 0])
    return jax.lax.while_loop(unsettled, sweep, (zeros, zeros[0] + jnp.inf))[0]


def expert(
    table: tuple[Array, Array], rewards: Array, discount: Array, alphas: Array, tol: float
) -> Array:
    """`[L, S]` values for positive temperatures, as an experienced JAX user would find them.

    All lanes share one loop and are its last axis. It stops on the span of the change, and then
    moves to the middle of the interval that this span leaves. `discount` and `rewards` may end
    with the lanes' axis too.
    """
    successors, probs = table
    rewards = rewards.reshape(*probs.shape[:2], -1)
    can_end, horizon = (probs.sum(-1) < 1 - 1e-9).any(), discount / (1 - discount)

    def sweep(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        value = state[0]
        columns = zip(jnp.unstack(successors, axis=-1), jnp.unstack(probs, axis=-1), strict=True)
        q = rewards + discount * sum(p[..., None] * value[s] for s, p in columns)
        new = alphas * jax.nn.logsumexp(q / alphas, 1)
        ends = jnp.stack([(new - value).min(0), -(new - value).max(0)])
        low, negated_high = horizon * jnp.where(can_end, jnp.minimum(ends, 0), ends)
        return new, (low - negated_high) / 2, -(low + negated_high).min() / 2

    start = jnp.zeros((len(rewards), len(alphas))), 0 * alphas, jnp.array(jnp.inf)
    value, middle, _ = jax.lax.while_loop(lambda state: state[2] > tol, sweep, start)
    return (value + middle).T
