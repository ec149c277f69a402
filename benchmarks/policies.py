"""`evaluate` against the same job in plain JAX, which is one dense `jnp.linalg.solve`."""

from collections.abc import Callable, Iterator

import jax
import jax.numpy as jnp
import numpy as np

import softdp
from benchmarks import models
from benchmarks.harness import Row, Setting, measure

TOL = 1e-6


def rows(name: str, table: models.Table, dense: bool, count: int, seed: int) -> Iterator[Row]:
    random, one, transitions = np.random.default_rng(seed), table.mdp(dense), table.dense()
    logits = jnp.asarray(random.normal(size=table.rewards.shape))
    many = one.replace(rewards=random.random((count, *logits.shape)))

    def ours(logits: jax.Array, mdp: softdp.MDP) -> jax.Array:
        return softdp.evaluate(mdp, jax.nn.softmax(logits), tol=TOL).value

    def plain(logits: jax.Array, transitions: jax.Array, rewards: jax.Array) -> jax.Array:
        policy = jax.nn.softmax(logits)
        chain = table.discount * jnp.einsum("sa,sat->st", policy, transitions)
        return jnp.linalg.solve(jnp.eye(len(chain)) - chain, (policy * rewards).sum(-1).T).T

    def gradient(function: Callable) -> Callable:
        return jax.grad(lambda *arguments: function(*arguments).mean())

    for work, mdp, transform in [
        (f"evaluate {count} rewards", many, lambda function: function),
        ("grad through evaluate", one, gradient),
    ]:
        first, second = jax.jit(transform(ours)), jax.jit(transform(plain))
        arrays = jnp.asarray(transitions), mdp.rewards
        own = measure(lambda f=first, mdp=mdp: f(logits, mdp), repeats=25)
        peer = measure(lambda f=second, arrays=arrays: f(logits, *arrays), repeats=25)
        error = float(jnp.abs(own.result - peer.result).max())
        yield Row(f"{work}, {name}", own.best, error, 2 * TOL, "plain JAX", peer.best, 1)


def suite(scale: str, setting: Setting) -> Iterator[Row]:
    states, count, seed = *((6, 3) if scale == "tiny" else (setting.sized(500), 800)), setting.seed
    yield from rows(f"dense {states}×4", models.full(states, 4, 0.99, seed), True, count, seed)
    if scale != "tiny":
        side = setting.sized(22, 2)
        table = models.garnet(states, 4, 5, 0.99, seed)
        yield from rows(f"garnet({states},4,5)", table, False, count, seed)
        yield from rows(f"grid({side})", models.grid(side, 0.99, seed), False, count, seed)
