"""The baseline: plain value iteration in one `lax.while_loop`, with the sup-norm stopping rule."""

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
