"""`from_env` against a search by hand: a jitted `vmap` of the step, and a dictionary of states.

Both sides compile in every call, as they do for a user who builds a model once.
"""

from collections import Counter
from collections.abc import Callable, Iterator

import jax
import jax.numpy as jnp
import numpy as np
from scipy import sparse

import softdp
from benchmarks.harness import Row, measure

DISCOUNT, BATCH = 0.99, 256
MOVES = np.array([[0, 1], [0, -1], [1, 0], [-1, 0]], np.int32)


def grid(rows: int, columns: int, slip: float) -> Callable:
    """The step on a grid whose far corner ends the episode."""
    corner = np.array([rows - 1, columns - 1], np.int32)

    def step(key: jax.Array, cell: jax.Array, action: jax.Array) -> tuple:
        ahead = jnp.clip(cell + jnp.asarray(MOVES)[action], 0, corner)
        if slip:
            ahead = jnp.where(jax.random.bernoulli(key, slip), cell, ahead)
        return ahead, -1.0, (ahead == corner).all()

    return step


def reset(key: jax.Array) -> jax.Array:
    return jnp.zeros(2, jnp.int32)


def by_hand(step: Callable, samples: int) -> softdp.MDP:
    """It is told whether the step is random, and knows that a state is one array of integers."""
    key, actions, size = jax.random.key(0), len(MOVES), max(BATCH // samples, 1)
    action = np.tile(np.repeat(np.arange(actions), samples), size)

    @jax.jit
    def expand(cells: jax.Array, first: int) -> tuple:
        keys = jax.random.split(jax.random.fold_in(key, first), len(action))
        return jax.vmap(step)(keys, jnp.repeat(cells, actions * samples, 0), action)

    cells, first, counts, rewards = [tuple(reset(key).tolist())], 0, Counter(), []
    numbers = {cells[0]: 0}
    while part := cells[first : first + size]:
        padded = np.zeros((size, 2), np.int32)
        padded[: len(part)] = part
        used = len(part) * actions * samples
        ahead, reward, done = (np.asarray(x)[:used] for x in expand(padded, first))
        for i, (cell, over) in enumerate(zip(map(tuple, ahead.tolist()), done, strict=True)):
            if not over:
                if cell not in numbers:
                    numbers[cell] = len(cells)
                    cells.append(cell)
                counts[first * actions + i // samples, numbers[cell]] += 1
        rewards.append(reward.reshape(-1, actions, samples).mean(2))
        first += len(part)
    entries = np.array(list(counts.values())) / samples, np.array(list(counts)).T
    table = sparse.csr_array(entries, shape=(len(cells) * actions, len(cells)))
    exits = np.clip(1 - table.sum(1), 0, 1).reshape(-1, actions)
    return softdp.from_arrays(
        table, np.concatenate(rewards), DISCOUNT, layout="sas", exit_prob=exits
    )


def row(rows: int, columns: int, slip: float, samples: int) -> Row:
    def ours() -> softdp.Explored:
        step, key = grid(rows, columns, slip), jax.random.key(0)
        return softdp.from_env(reset, step, len(MOVES), DISCOUNT, key=key, samples=samples)

    own = measure(ours, repeats=3)
    peer = measure(lambda: by_hand(grid(rows, columns, slip), samples if slip else 1), repeats=3)
    model = own.result
    assert model.mdp.num_states == peer.result.num_states == rows * columns - 1
    per_move = DISCOUNT * (1 - slip) / (1 - DISCOUNT * slip)
    truth = -(1 - per_move ** (rows + columns - 2)) / (1 - DISCOUNT)
    error = abs(float(softdp.solve(model.mdp, tol=1e-7).value[0]) - truth)
    tolerance = 4 * float(model.standard_error()) if slip else 1e-6
    work = f"from_env, {'slippery' if slip else 'deterministic'} {rows:,}×{columns:,} grid"
    return Row(work, own.best, error, tolerance, "by hand", peer.best, 1, {"first": own.first})


def suite(scale: str) -> Iterator[Row]:
    yield row(10, 10, 0.0, 2)
    if scale != "tiny":
        yield row(317, 317, 0.0, 2)
        yield row(1, 100_001, 0.0, 2)
        yield row(10, 10, 0.2, 1024)
        yield row(40, 40, 0.2, 1024)
