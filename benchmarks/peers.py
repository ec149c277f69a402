"""Other solvers, each prepared outside the timed call. One that is not installed is skipped."""

import functools
import importlib.util
import multiprocessing
from collections.abc import Callable, Iterator

import numpy as np
from scipy.sparse.linalg import splu

from benchmarks.harness import measure, once
from benchmarks.models import Table

Solver = Callable[[], np.ndarray]


def installed(name: str) -> bool:
    return importlib.util.find_spec(name) is not None


def quantecon(table: Table, method: str, tol: float, dense: bool = False) -> Solver:
    from quantecon.markov import DiscreteDP

    if dense:
        model = DiscreteDP(table.rewards, table.dense(), table.discount)
    else:
        allowed = np.isfinite(table.rewards)
        rows = table.matrix()[np.flatnonzero(allowed)]
        model = DiscreteDP(table.rewards[allowed], rows, table.discount, *np.nonzero(allowed))
    return lambda: model.solve(method, epsilon=2 * tol, max_iter=10**7).v  # within epsilon / 2


def _time_quantecon(table: Table, method: str, tol: float) -> tuple[float, np.ndarray]:
    quantecon(_smallest(), method, tol)()  # Numba compiles
    timing = measure(quantecon(table, method, tol), patience=1.5)
    return timing.best, timing.result


def _time_mdpsolver(table: Table, method: str, tol: float) -> tuple[float, np.ndarray]:
    import mdpsolver

    allowed, matrix = np.isfinite(table.rewards), table.matrix()
    actions = allowed.shape[1]

    def nested(flat: np.ndarray) -> list:
        rows = np.split(flat, matrix.indptr[1:-1])
        return [
            [rows[s * actions + a].tolist() for a in np.flatnonzero(row)]
            for s, row in enumerate(allowed)
        ]

    lists = {
        "rewards": [r[row].tolist() for r, row in zip(table.rewards, allowed, strict=True)],
        "tranMatProbs": nested(matrix.data),
        "tranMatColumns": nested(matrix.indices),
    }
    times = []
    for _ in range(2):  # a fresh model each time, since a second solve starts from the first
        model = mdpsolver.model()
        model.mdp(discount=table.discount, **lists)
        times.append(once(lambda model=model: model.solve(algorithm=method, tolerance=tol))[0])
    return min(times), np.array(model.getValueVector())


def _smallest() -> Table:
    return Table(np.zeros((1, 1, 1), np.int32), np.ones((1, 1, 1)), np.ones((1, 1)), 0.5)


TIMERS = {"quantecon": _time_quantecon, "mdpsolver": _time_mdpsolver}


def _timings(table: Table, tol: float, names: tuple[str, ...]) -> Iterator[tuple]:
    """Every method of every peer, each in a process that is stopped if it takes too long."""
    table = table.endless()
    for name in filter(installed, names):
        limit = 15 + table.probs.size / 4e5
        for method in ("mpi", "pi", "vi"):
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                job = pool.apply_async(TIMERS[name], (table, method, tol))
                try:
                    wall, result = once(functools.partial(job.get, limit))
                except multiprocessing.TimeoutError:
                    yield f"{name} {method}", limit, None
                else:
                    limit = min(limit, 1.5 * wall + 2)  # a method that takes longer has lost
                    yield f"{name} {method}", *result


def fastest(
    table: Table, truth: np.ndarray, tol: float, names: tuple[str, ...] = tuple(TIMERS)
) -> tuple[str | None, float | None, dict[str, str]]:
    """The fastest method that is about as accurate as `tol`, its time, and who dropped out."""
    right, dropped = [], {}
    for name, seconds, value in _timings(table, tol, names):
        if value is None:
            dropped[name] = f"overran {seconds:.0f} s"
        elif (error := np.abs(value - truth).max()) > 2 * tol:
            dropped[name] = f"was off by {error:.1e}"
        else:
            right.append((name, seconds))
    return *min(right, key=lambda entry: entry[1], default=(None, None)), dropped


def newton(table: Table, alpha: float, tol: float, value: np.ndarray | None = None) -> np.ndarray:
    """Soft policy iteration with SciPy's sparse LU."""
    value = np.zeros(len(table.rewards)) if value is None else value
    for _ in range(10_000):
        residual, policy = table.improve(value, alpha)
        if np.abs(residual).max() <= tol * (1 - table.discount):
            return value
        value = value + splu(table.newton_system(policy)).solve(residual)
    raise RuntimeError("Newton's method did not converge")
