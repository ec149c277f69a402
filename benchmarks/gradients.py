"""The value and gradient of mean V in the rewards, against optimistix's implicit solvers."""

from collections.abc import Callable, Iterator

import jax
import jax.numpy as jnp
import numpy as np

import softdp
from benchmarks import models, peers, textbook
from benchmarks.harness import Row, Setting, measure

TOL = 1e-6


def optimistix_losses(table: models.Table, alpha: float) -> dict[str, Callable]:
    import lineax
    import optimistix as optx

    def step(value: jax.Array, rewards: jax.Array) -> jax.Array:
        transitions = jnp.asarray(table.next_states), jnp.asarray(table.probs)
        return textbook.backup(transitions, rewards, table.discount)(value, alpha)

    def loss(solver: object, linear: object) -> Callable:
        start, adjoint = jnp.zeros(len(table.rewards)), optx.ImplicitAdjoint(linear)
        options = {"max_steps": 10**6, "adjoint": adjoint}
        return lambda r: optx.fixed_point(step, solver, start, r, **options).value.mean()

    iteration, losses = optx.FixedPointIteration(0, TOL * (1 - table.discount)), {}
    for name, linear in {"LU": lineax.LU(), "GMRES": lineax.GMRES(TOL, TOL / 100)}.items():
        newton = optx.Newton(0, TOL, linear_solver=linear)
        losses[f"optimistix Newton, {name}"] = loss(newton, linear)
        losses[f"optimistix fixed point, {name}"] = loss(iteration, linear)
    return losses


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

    timed, failed = {}, {}
    if target and peers.installed("optimistix"):
        for peer, function in optimistix_losses(table, alpha).items():
            compiled = jax.jit(jax.value_and_grad(function))
            try:
                timing = measure(lambda compiled=compiled: compiled(mdp.rewards), patience=1)
            except RuntimeError:  # restarted GMRES stalls on a slow chain
                failed[peer] = "did not converge"
                continue
            assert np.abs(timing.result[1] - visits).sum() < 1e-4 * visits.sum()
            timed[peer] = timing.best
    peer, seconds = min(timed.items(), key=lambda entry: entry[1], default=(None, None))
    notes = {"cost over the value alone (target 2.5)": both.best / alone.best, **failed}
    return Row(
        f"gradient, {name}, α={alpha:g}", both.best, error, 1e-5, peer, seconds, target, notes
    )


def suite(scale: str, setting: Setting) -> Iterator[Row]:
    if scale == "tiny":
        yield row("grid(4,.99)", models.grid(4, 0.99), 0.3, None)
        return
    sized, seed = setting.sized, setting.seed
    for make, arguments, alpha, target in [
        (models.replacement, (sized(175), 0.9999), 1.0, 1),
        (models.grid, (sized(32, 2), 0.99, seed), 0.3, 5),
        (models.garnet, (sized(1000), 4, 5, 0.99, seed), 0.1, 20),
        (models.garnet, (sized(100_000), 5, 20, 0.99, seed), 0.1, None),
        (models.grid, (sized(316, 2), 0.99, seed), 0.3, None),
    ]:
        yield row(f"{make.__name__}{arguments}", make(*arguments), alpha, target)
