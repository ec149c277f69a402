"""What `sweep` adds to `solve`: time in memory, returns, and peak memory with a store."""

import json
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import jax
import numpy as np
import xarray as xr

import softdp
from benchmarks.harness import Row, measure, once, peak_bytes
from softdp import problems

TOL = 1e-6
MOST_BYTES = 1.5e9
# The side of the grid world, and the temperatures in memory and with a store.
SIZES = {"tiny": (4, 16, 16), "cpu": (50, 4096, 100_000), "gpu": (50, 4096, 100_000)}


def grid(side: int) -> softdp.MDP:
    rows = ["." * side] * (side - 1) + ["." * (side - 1) + "G"]
    return problems.gridworld(rows, 0.99, slip=0.2)


def suite(scale: str) -> Iterator[Row]:
    side, in_memory, stored = SIZES[scale]
    yield against_solve(f"grid({side})", grid(side), in_memory)
    if scale != "tiny":
        yield against_solve("garnet(1000)", problems.garnet(jax.random.key(0), 1000), in_memory)
        yield from with_returns("garnet(1000)", problems.garnet(jax.random.key(0), 1000), in_memory)
        yield from with_returns("grid(4)", grid(4), 16)
    yield from with_returns(f"grid({side})", grid(side), in_memory)
    yield with_store(side, stored)


def against_solve(name: str, mdp: softdp.MDP, lanes: int) -> Row:
    alphas = np.geomspace(1e-3, 10, lanes)
    ours = measure(lambda: softdp.sweep(mdp, alpha=alphas, tol=TOL, progress=False))
    eager = measure(lambda: softdp.solve(mdp, alphas, tol=TOL).value)
    error = float(np.abs(ours.result["value"].values - eager.result).max())
    work = f"sweep in memory, {name}, {lanes:,} temperatures"
    target = 1 / 1.5 if lanes >= 4096 else None  # a few lanes time only the overhead
    return Row(work, ours.best, error, 2 * TOL, "eager solve", eager.best, target)


def with_returns(name: str, mdp: softdp.MDP, lanes: int) -> Iterator[Row]:
    """Beside the sweep alone, and beside a sweep whose policies are then evaluated."""
    alphas = np.geomspace(1e-3, 10, lanes)

    def swept(*fields: str) -> xr.Dataset:
        return softdp.sweep(mdp, alpha=alphas, tol=TOL, fields=fields, progress=False)

    def by_hand() -> jax.Array:
        return softdp.evaluate(mdp, swept("policy")["policy"].values, tol=TOL).value @ mdp.initial

    ours, alone = measure(lambda: swept("returns")), measure(swept)
    evaluated = measure(by_hand, repeats=1)
    error = np.abs(ours.result["start_return"].values - evaluated.result)
    error = float((error / (1 + alphas * (1 + ours.result["start_entropy"].values))).max())
    work = f"sweep with returns, {name}, {lanes:,} temperatures"
    target = 1 / 1.5 if lanes >= 4096 else None
    yield Row(work, ours.best, error, 3 * TOL, "the sweep alone", alone.best, target)
    yield Row(work, ours.best, error, 3 * TOL, "sweep, then evaluate", evaluated.best, 1.0)


def with_store(side: int, lanes: int) -> Row:
    """In a new process, whose peak memory is then the sweep's."""
    command = [sys.executable, "-m", "benchmarks.scale", str(side), str(lanes)]
    done = subprocess.run(
        command, cwd=Path(__file__).parents[1], stdout=subprocess.PIPE, check=True
    )
    seconds, error, peak = json.loads(done.stdout)
    verdict = "met" if peak < MOST_BYTES else "MISSED"
    notes = {"peak memory": f"{peak / 1e9:.2f} GB (target {MOST_BYTES / 1e9} GB: {verdict})"}
    work = f"sweep with a store, grid({side}), {lanes:,} temperatures, cold"
    return Row(work, seconds, error, 2 * TOL, notes=notes)


def _store_job(side: int, lanes: int) -> tuple[float, float, int]:
    jax.config.update("jax_enable_x64", True)
    mdp, alphas = grid(side), np.geomspace(1e-3, 10, lanes)
    with tempfile.TemporaryDirectory() as folder:
        seconds, result = once(lambda: softdp.sweep(mdp, alpha=alphas, tol=TOL, store=folder))
        peak = peak_bytes()
        assert not result["status"].any()
        sample = np.linspace(0, lanes - 1, 16).astype(int)
        values = np.array([result["value"][i].values for i in sample])
    error = np.abs(values - softdp.solve(mdp, alphas[sample], tol=TOL).value).max()
    return seconds, float(error), peak


if __name__ == "__main__":
    print(json.dumps(_store_job(*map(int, sys.argv[1:]))))
