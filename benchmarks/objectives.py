"""Tsallis entropy and risk against the Shannon solve, and constraints against SciPy's HiGHS."""

from collections.abc import Iterator

import numpy as np
from scipy import optimize, sparse

import softdp
from benchmarks import models
from benchmarks.harness import Row, measure, once

TOL, ALPHA, RISK = 1e-6, 0.1, 0.5


def objectives(name: str, table: models.Table, dense: bool = False) -> Iterator[Row]:
    mdp = table.mdp(dense)
    shannon = measure(lambda: softdp.solve(mdp, ALPHA, tol=TOL))
    for label, options in [
        ("Tsallis", {"regulariser": softdp.Tsallis()}),
        ("risk", {"risk": RISK}),
    ]:
        timing = measure(lambda options=options: softdp.solve(mdp, ALPHA, tol=TOL, **options))
        bound = float(timing.result.error_bound)
        yield Row(f"{label}, {name}", timing.best, bound, TOL, "Shannon", shannon.best, 1 / 3)


def constrained(states: int) -> Row:
    table, random = models.garnet(states, 4, 3, 0.99), np.random.default_rng(0)
    mdp, costs = table.mdp(), random.random((3, states, 4))
    budgets = np.full(3, 0.42 / (1 - table.discount))
    ours = measure(lambda: softdp.solve_constrained(mdp, costs, budgets))
    flow = (
        sparse.kron(sparse.eye_array(states), np.ones((1, 4))) - table.discount * table.matrix().T
    )
    program = (
        -table.rewards.ravel(),
        costs.reshape(3, -1),
        budgets,
        flow,
        np.full(states, 1 / states),
    )
    seconds, answer = once(lambda: optimize.linprog(*program, method="highs-ipm"))
    limit = {"time_limit": seconds}
    other, simplex = once(lambda: optimize.linprog(*program, method="highs-ds", options=limit))
    seconds = min(seconds, other) if simplex.success else seconds
    error, notes = (
        abs(float(ours.result.value) + answer.fun),
        {"solves": int(ours.result.iterations)},
    )
    return Row(f"garnet({states},4,3), 3 costs", ours.best, error, TOL, "HiGHS", seconds, 10, notes)


def suite(scale: str) -> Iterator[Row]:
    if scale == "tiny":
        yield from objectives("grid(3)", models.grid(3, 0.9))
        yield constrained(20)
        return
    yield from objectives("garnet(20000,4,5)", models.garnet(20_000, 4, 5, 0.99))
    yield from objectives("grid(60)", models.grid(60, 0.99))
    yield from objectives("savings(100,7)", models.savings(100, 7, 0.98))
    yield from objectives("dense 300×4", models.full(300, 4, 0.99), dense=True)
    yield constrained(2000)
