"""The value and gradient of mean V in the rewards, against optimistix's implicit solvers."""

from collections.abc import Callable, Iterator

import jax
import jax.numpy as jnp
import numpy as np

import softdp
from benchmarks import models, peers, textbook
from benchmarks.harness import Row, measure

TOL = 1e-6


def optimistix_losses(table: models.Table, alpha: float) -> dict[str, Callable]:
    import optimistix as optx

    def step(value: jax.Array, rewards: jax.Array) -> jax.Array:
        transitions = jnp.asarray(table.next_states), jnp.asarray(table.probs)
        return textbook.backup(transitions, rewards, table.discount)(value, alpha)

    def loss(solver: object) -> Callable:
        start = jnp.zeros(len(table.rewards))
        return lambda r: optx.fixed_point(step, solver, start, r, max_steps=10**6).value.mean()

    return {
        "optimistix Newton": loss(optx.Newton(0, TOL)),
        "optimistix fixed point": loss(optx.FixedPointIteration(0, TOL * (1 - table.discount))),
    }


def row(name: str, table: models.Table, alpha: float, target: float | None) -> Row:
    mdp = table.mdp()

    def loss(rewards: jax.Array, mdp: softdp.MDP) -> jax.Array:
        changed = mdp.replace(rewards=rewards, discount=table.discount)
        return softdp.solve(changed, alpha, tol=TOL).value.mean()

    alone, both = (
        measure(lambda f=f: f(mdp.rewards, mdp), repeats=15)
        for f in (jax.jit(loss), jax.jit(jax.value_and_grad(loss)))
    )
    # The gradient is an occupancy: what flows into each state equals what flows out.
    visits = np.asarray(both.result[1])
    inflow = 1 / len(visits) + table.discount * (visits.ravel() @ table.matrix())
    policy = table.improve(np.asarray(softdp.solve(mdp, alpha).value), alpha)[1]
    error = np.abs(inflow[:, None] * policy - visits).sum() / visits.sum()

    timed = {}
    if target and peers.installed("optimistix"):
        for peer, function in optimistix_losses(table, alpha).items():
            compiled = jax.jit(jax.value_and_grad(function))
            timing = measure(lambda compiled=compiled: compiled(mdp.rewards))
            assert np.abs(timing.result[1] - visits).sum() < 1e-4 * visits.sum()
            timed[peer] = timing.best
    peer, seconds = min(timed.items(), key=lambda entry: entry[1], default=(None, None))
    notes = {"cost over the value alone (target 2.5)": both.best / alone.best}
    return Row(
        f"gradient, {name}, α={alpha:g}", both.best, error, 1e-5, peer, seconds, target, notes
    )


def suite(scale: str) -> Iterator[Row]:
    if scale == "tiny":
        yield row("grid(4,.99)", models.grid(4, 0.99), 0.3, None)
        return
    yield row("replacement(175,.9999)", models.replacement(175, 0.9999), 1.0, 1)
    yield row("grid(32,.99)", models.grid(32, 0.99), 0.3, 5)
    yield row("garnet(1000,4,5,.99)", models.garnet(1000, 4, 5, 0.99), 0.1, 20)
    yield row("garnet(100000,5,20,.99)", models.garnet(100_000, 5, 20, 0.99), 0.1, None)
    yield row("grid(316,.99)", models.grid(316, 0.99), 0.3, None)
