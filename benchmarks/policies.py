"""`evaluate` and `successor_features` against plain JAX, which is one `jnp.linalg.solve`."""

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


def successors(name: str, table: models.Table, dense: bool, count: int, seed: int) -> Row:
    random, mdp = np.random.default_rng(seed), table.mdp(dense)
    policy = jax.nn.softmax(random.normal(size=table.rewards.shape))
    features, transitions = jnp.asarray(random.random((*policy.shape, count))), table.dense()

    @jax.jit
    def ours(mdp: softdp.MDP, policy: jax.Array, features: jax.Array) -> tuple:
        result = softdp.successor_features(mdp, policy, features)
        return result.value, result.q

    @jax.jit
    def plain(transitions: jax.Array, policy: jax.Array, features: jax.Array) -> tuple:
        chain = table.discount * jnp.einsum("sa,sat->st", policy, transitions)
        mean = jnp.einsum("sa,sad->sd", policy, features)
        value = jnp.linalg.solve(jnp.eye(len(chain)) - chain, mean)
        return value, features + table.discount * transitions @ value

    transitions = jnp.asarray(transitions)
    own = measure(lambda: ours(mdp, policy, features), repeats=25)
    peer = measure(lambda: plain(transitions, policy, features), repeats=25)
    error = max(float(jnp.abs(a - b).max()) for a, b in zip(own.result, peer.result, strict=True))
    return Row(
        f"{count} successor features, {name}", own.best, error, TOL, "plain JAX", peer.best, 1
    )


def suite(scale: str, setting: Setting) -> Iterator[Row]:
    states, count, seed = *((6, 3) if scale == "tiny" else (setting.sized(500), 800)), setting.seed
    tables = [(f"dense {states}×4", models.full(states, 4, 0.99, seed), True)]
    if scale != "tiny":
        side = setting.sized(22, 2)
        tables.append((f"garnet({states},4,5)", models.garnet(states, 4, 5, 0.99, seed), False))
        tables.append((f"grid({side})", models.grid(side, 0.99, seed), False))
    for table in tables:
        yield from rows(*table, count, seed)
        for features in (count,) if scale == "tiny" else (16, states):
            yield successors(*table, features, seed)
    if scale != "tiny":
        yield successors("dense 25×4", models.full(25, 4, 0.99, seed), True, 8, seed)
