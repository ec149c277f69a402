"""Single models and batches of models, against QuantEcon and mdpsolver."""

from collections.abc import Callable, Iterator

import jax
import numpy as np

import softdp
from benchmarks import models, peers, textbook
from benchmarks.harness import Row, measure, once
from softdp import problems

TOL = 1e-6


def footprint(mdp: softdp.MDP, alpha: float) -> dict[str, float]:
    """The model's size, and what XLA allocates beside it for a solve."""
    discount = float(mdp.discount.ravel()[0])
    solve = jax.jit(lambda mdp: softdp.solve(mdp.replace(discount=discount), alpha, tol=TOL))
    used = solve.lower(mdp).compile().memory_analysis()
    extra = used.temp_size_in_bytes + used.output_size_in_bytes
    return {"model MB": used.argument_size_in_bytes / 1e6, "solve MB": extra / 1e6}


def single(
    work: str,
    table: models.Table,
    target: float,
    against: tuple[str, ...],
    build: Callable[[], softdp.MDP] | None = None,
) -> Row:
    built, mdp = once(build or table.mdp)
    timing = measure(lambda: softdp.solve(mdp, tol=TOL).value)
    truth = np.asarray(softdp.solve(mdp, tol=TOL / 100, strict=False).value)
    error = np.abs(timing.result - truth).max() + table.error(truth)
    notes = {"build s": built, "compile s": timing.first - timing.best, **footprint(mdp, 0.0)}
    return Row(
        work, timing.best, error, TOL, *peers.fastest(table, truth, TOL, against), target, notes
    )


def many(count: int) -> Iterator[Row]:
    tables = [models.garnet(64, 4, 3, 0.99, seed) for seed in range(count)]
    P, rewards = np.stack([t.dense() for t in tables]), np.stack([t.rewards for t in tables])
    built, mdp = once(lambda: softdp.MDP(P, rewards, 0.99))
    for alpha in (0.0, 0.1):
        timing = measure(lambda alpha=alpha: softdp.solve(mdp, alpha, tol=TOL).value)
        truth = np.stack([peers.newton(table, alpha, 1e-9) for table in tables])
        rivals, target = {}, 50 if alpha else 2
        if alpha:
            plain = jax.jit(jax.vmap(lambda P, r: textbook.solve(P, r, 0.99, 0.1, TOL)))
            rivals["textbook under vmap"] = lambda plain=plain: plain(mdp.transitions, mdp.rewards)
        elif peers.installed("quantecon"):
            for method in ("pi", "mpi"):
                solvers = [peers.quantecon(table, method, TOL, dense=True) for table in tables]
                rivals[f"quantecon {method} loop"] = lambda solvers=solvers: [f() for f in solvers]
        timed = {name: measure(rival) for name, rival in rivals.items()}
        assert all(np.abs(np.asarray(t.result) - truth).max() < 1.01 * TOL for t in timed.values())
        seconds, name = min(((t.best, name) for name, t in timed.items()), default=(None, None))
        notes = {"build s": built, "first call s": timing.first, **footprint(mdp, alpha)}
        work = f"{count:,} dense garnet(64,4,3,.99), α={alpha:g}"
        yield Row(
            work,
            timing.best,
            np.abs(timing.result - truth).max(),
            TOL,
            name,
            seconds,
            target,
            notes,
        )


def suite(scale: str) -> Iterator[Row]:
    tiny = scale == "tiny"
    against = () if tiny else tuple(peers.TIMERS)
    for make, full, small, target in [
        (models.garnet, (100_000, 5, 20, 0.99), (30, 5, 3, 0.99), 2),
        (models.grid, (200, 0.999), None, 2),
        (models.savings, (300, 7, 0.98), None, 1),
        (models.replacement, (2000, 0.9999), None, 0.5),
        (models.queue, (2000, 0.999), None, 0.5),
    ]:
        if args := small if tiny else full:
            yield single(f"{make.__name__}{args}", make(*args), target, against)
    size = (8, 3, 0.98) if tiny else (300, 7, 0.98)
    yield single(
        f"savings{size} as an operator",
        models.savings(*size),
        4,
        against[:1],
        lambda: problems.savings(*size, structured=True),
    )
    yield from many(4 if tiny else 1024)
