"""Single models and batches of models, against QuantEcon and mdpsolver."""

from collections.abc import Callable, Iterator

import jax
import numpy as np

import softdp
from benchmarks import models, peers, textbook
from benchmarks.harness import Row, Setting, measure, once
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
    peer, seconds, dropped = peers.fastest(table, truth, TOL, against)
    return Row(work, timing.best, error, TOL, peer, seconds, target, notes | dropped)


def many(count: int, first: int) -> Iterator[Row]:
    tables = [models.garnet(64, 4, 3, 0.99, first + seed) for seed in range(count)]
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


def mazes(count: int, rooms: int, first: int) -> Row:
    """In a deterministic maze, nothing is better than plain value iteration."""
    mdp = softdp.stack(models.maze(rooms, 0.99, first + seed).mdp() for seed in range(count))
    auto, plain = (
        measure(lambda method=method: softdp.solve(mdp, tol=TOL, method=method).value)
        for method in ("auto", "value_iteration")
    )
    error, work = np.abs(auto.result - plain.result).max(), f"{count:,} of maze({rooms}), α=0"
    return Row(work, auto.best, error, 2 * TOL, "our value_iteration", plain.best, 1)


def suite(scale: str, setting: Setting) -> Iterator[Row]:
    sized, seed = setting.sized, setting.seed
    if scale == "tiny":
        yield single("garnet(30,5,3,.99)", models.garnet(30, 5, 3, 0.99), 3, ())
        yield from many(4, seed)
        yield mazes(4, 2, seed)
        return
    savings = sized(300, 2), 7, 0.98
    for make, arguments, target in [
        (models.garnet, (sized(100_000), 5, 20, 0.99, seed), 3),
        (models.grid, (sized(200, 2), 0.999, seed), 3),
        (models.savings, savings, 2),
        (models.replacement, (sized(2000), 0.9999), 1),
        (models.queue, (sized(2000), 0.999), 1),
    ]:
        yield single(f"{make.__name__}{arguments}", make(*arguments), target, tuple(peers.TIMERS))
    yield single(
        f"savings{savings} as an operator",
        models.savings(*savings),
        6,
        ("quantecon",),
        lambda: problems.savings(*savings, structured=True),
    )
    yield from many(sized(1024), seed)
    yield mazes(1024, sized(6, 2), seed)
