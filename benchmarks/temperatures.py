"""Thousands of temperatures of one model, against plain value iteration and a Newton loop."""

from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np

import softdp
from benchmarks import models, peers, textbook
from benchmarks.harness import Row, measure, once

TOL = 1e-6
SAMPLED = 16  # temperatures on which the baseline is timed; its time is then scaled up


def rows(
    name: str,
    table: models.Table,
    count: int,
    target: float,
    dense: bool = False,
    newton: bool = False,
) -> Iterator[Row]:
    mdp, alphas = table.mdp(dense), jnp.geomspace(1e-3, 10, count)
    solve = jax.jit(lambda mdp, alphas: softdp.solve(mdp, alphas, tol=TOL).value)
    ours = measure(lambda: solve(mdp, alphas))

    some = np.linspace(0, count - 1, SAMPLED).astype(int)
    transitions = mdp.transitions if dense else (mdp.transitions.next_states, mdp.transitions.probs)

    def plain(transitions: jax.Array, alphas: jax.Array) -> jax.Array:
        return jax.vmap(lambda a: textbook.solve(transitions, mdp.rewards, table.discount, a, TOL))(
            alphas
        )

    compiled = jax.jit(plain).lower(transitions, alphas[some]).compile()
    baseline = measure(lambda: compiled(transitions, alphas[some]), repeats=2)
    assert np.abs(baseline.result - ours.result[some]).max() <= 2 * TOL

    # Every lane, unless each check is a pass over a huge table.
    checked = some if table.probs.size > 10**6 else range(count)
    values, temperatures = np.asarray(ours.result), np.asarray(alphas)
    error = max(table.error(values[i], temperatures[i]) for i in checked)
    work, notes = f"{name}, {count:,} temperatures", {"compile s": ours.first - ours.best}
    peer = f"textbook, scaled from {SAMPLED}", baseline.best * count / SAMPLED
    yield Row(work, ours.best, error, 2 * TOL, *peer, target, notes)
    if newton:

        def loop() -> np.ndarray | None:
            value = None
            for alpha in temperatures:
                value = peers.newton(table, alpha, TOL, value)
            return value

        seconds, last = once(loop)
        assert np.abs(last - values[-1]).max() <= 2 * TOL
        yield Row(work, ours.best, error, 2 * TOL, "warm-started SciPy Newton", seconds, 30)


def suite(scale: str) -> Iterator[Row]:
    if scale == "tiny":
        yield from rows("grid(5,.99)", models.grid(5, 0.99), 64, 250, newton=True)
        return
    yield from rows("grid(50,.99)", models.grid(50, 0.99), 4096, 250, newton=scale == "cpu")
    yield from rows("garnet(1000,4,3,.99)", models.garnet(1000, 4, 3, 0.99), 4096, 1000)
    yield from rows("queue(2000,.99)", models.queue(2000, 0.99), 4096, 250)
    yield from rows("maze(20,.99)", models.maze(20, 0.99), 4096, 250)
    yield from rows("dense 1000×8, γ=.99", models.full(1000, 8, 0.99), 4096, 250, dense=True)
