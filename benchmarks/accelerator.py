"""This suite checks the bounds on a device, and measures it. It needs no optional package.

Without an accelerator, it runs the accelerator's programs on the CPU.
"""

import dataclasses
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np

import softdp
from benchmarks import models, peers, textbook
from benchmarks.counter import as_accelerator
from benchmarks.harness import Row, measure, once
from softdp import problems

# States of the sparse model, states and lanes of the dense one, and side and lanes of a sweep.
SIZES = {
    "tiny": (30, 20, 4, 4, 64),
    "cpu": (100_000, 500, 64, 25, 128),
    "gpu": (4_000_000, 8192, 4096, 50, 4096),
}


def checks(scale: str) -> Iterator[Row]:
    """The bound must cover the true error on this device, in both precisions."""
    alphas = np.array([0, 1e-3, 0.3, 5])
    cases = [("dense garnet", models.garnet(20 if scale == "tiny" else 300, 4, 5, 0.99), True)]
    if scale != "tiny":
        cases += [("grid", models.grid(40, 0.999), False)]
        cases += [("replacement", models.replacement(3000, 0.9995), False)]
    for name, table, dense in cases:
        truth = np.stack([peers.newton(table, alpha, 1e-8) for alpha in alphas])
        for wide, share in ((True, 1e-9), (False, 1e-4)):
            with jax.enable_x64(wide):
                mdp = table.mdp(dense)
                timing = measure(lambda mdp=mdp: softdp.solve(mdp, alphas), repeats=1)
            error = np.abs(np.asarray(timing.result.value) - truth).max(1)
            assert np.all(error <= np.asarray(timing.result.error_bound) + 1e-8), name
            relative = ((error - 1e-8).clip(0) / np.abs(truth).max(1)).max()
            yield Row(f"check {name}, {mdp.dtype}", timing.best, float(relative), share)
    slope = jax.grad(lambda win: softdp.solve(problems.gambler(4, win=win)).value[1])
    seconds, gradient = once(lambda: slope(0.4))
    yield Row("check a gradient at γ=1, cold", seconds, abs(float(gradient) - 0.8), 1e-9)


def one_backup(mdp: softdp.MDP, lanes: int) -> float:
    """The time of a soft backup inside `solve`, from two runs of value iteration."""
    # Lanes with starts of their own are not predicted, and no backup of theirs is skipped.
    starts = jax.random.uniform(jax.random.key(0), (lanes, mdp.num_states))

    def run(backups: int) -> softdp.Solution:
        options = {"method": "value_iteration", "tol": 1e-300, "strict": False}
        return softdp.solve(mdp, 0.1, init=starts, max_iter=backups, **options)

    short, long = (measure(lambda n=n: run(n), repeats=3) for n in (1, 5))
    return (long.best - short.best) / float(long.result.iterations.mean() - 1)


def against_textbook(work: str, mdp: softdp.MDP, alphas: jax.Array, notes: dict) -> Row:
    table = mdp.transitions
    transitions = (table.next_states, table.probs) if isinstance(table, softdp.Sparse) else table
    solve = jax.jit(lambda mdp, alphas: softdp.solve(mdp, alphas, tol=1e-6).value)
    ours = measure(lambda: solve(mdp, alphas), repeats=3)
    some = np.unique(np.linspace(0, len(alphas) - 1, 16).astype(int))
    plain = jax.jit(jax.vmap(textbook.solve, (None, None, None, 0, None)))
    arguments = transitions, mdp.rewards, mdp.discount, alphas[some], 1e-6
    compiled = plain.lower(*arguments).compile()
    seconds, values = once(lambda: compiled(*arguments))
    if seconds < 1:  # a short run is worth repeating
        seconds = measure(lambda: compiled(*arguments), repeats=3).best
    error = float(jnp.abs(values - ours.result[some]).max())
    peer = f"textbook, scaled from {len(some)}", seconds * len(alphas) / len(some)
    return Row(work, ours.best, error, 2e-6, *peer, notes=notes)


def against_expert(side: int, lanes: int) -> Row:
    """The whole sweep on both sides, since a wide block is what an accelerator is good at."""
    table, alphas = models.grid(side, 0.99), jnp.geomspace(1e-3, 10, lanes)
    mdp, expert = table.mdp(), jax.jit(textbook.expert)
    solve = jax.jit(lambda mdp, alphas: softdp.solve(mdp, alphas, tol=1e-6).value)
    ours = measure(lambda: solve(mdp, alphas), repeats=3)
    arguments = jax.device_put((table[:2], table.rewards, table.discount, alphas, 1e-6))
    compiled = expert.lower(*arguments).compile()
    seconds, values = once(lambda: compiled(*arguments))
    error, work = float(jnp.abs(values - ours.result).max()), f"grid({side},.99), {lanes:,} α"
    return Row(work, ours.best, error, 2e-6, "expert", seconds, 100 if lanes >= 4096 else None)


def single_solves(scale: str) -> Iterator[Row]:
    """One solve should never be slower than the plain loop."""
    tables = {"grid(4,.99)": models.grid(4, 0.99)}
    if scale != "tiny":
        tables |= {
            "garnet(1000,4,3,.9)": models.garnet(1000, 4, 3, 0.9),
            "grid(50,.99)": models.grid(50, 0.99),
        }
    if scale == "gpu":
        tables |= {
            "grid(300,.99)": models.grid(300, 0.99),
            "replacement(5000,.999)": models.replacement(5000, 0.999),
        }
    for name, table in tables.items():
        row = against_textbook(f"{name}, α=0.1", table.mdp(), jnp.array([0.1]), {})
        yield dataclasses.replace(row, target=1)


def suite(scale: str) -> Iterator[Row]:
    if jax.default_backend() != "cpu":
        yield from comparisons(scale)
        return
    print("  There is no GPU, so its programs run on the CPU. The times say nothing of a GPU.")
    with as_accelerator():
        yield from (dataclasses.replace(row, target=None, notes={}) for row in comparisons(scale))


def comparisons(scale: str) -> Iterator[Row]:
    yield from checks(scale)
    yield from single_solves(scale)
    states, dense_states, lanes, side, sweep = SIZES[scale]
    key = jax.random.key(0)

    mdp = jax.jit(lambda key: problems.garnet(key, states, 5, 20, 0.9))(key)
    size = sum(x.nbytes for x in jax.tree.leaves(mdp))
    stream, read = jnp.ones(size // 8), jax.jit(jnp.sum)
    share = measure(lambda: read(stream)).best / one_backup(mdp, 1)
    notes = {"backup's share of memory bandwidth (goal 0.7)": share}
    yield against_textbook(f"garnet({states},5,20,.9), α=0.1", mdp, jnp.array([0.1]), notes)

    rows = jax.random.exponential(key, (dense_states, 8, dense_states))
    rewards = jax.random.uniform(key, (dense_states, 8))
    mdp = softdp.MDP(rows / rows.sum(-1, keepdims=True), rewards, 0.99)
    multiply = jax.jit(lambda a, b: jnp.matmul(a, b, precision="highest"))
    left, right = rows.reshape(-1, dense_states), jnp.ones((dense_states, max(lanes, dense_states)))
    peak = measure(lambda: multiply(left, right)).best * lanes / right.shape[1]
    notes = {"backup's share of the matrix-product peak (goal 0.7)": peak / one_backup(mdp, lanes)}
    work = f"dense {dense_states}×8, {lanes:,} temperatures"
    yield against_textbook(work, mdp, jnp.geomspace(1e-3, 10, lanes), notes)

    yield against_expert(side, sweep)
