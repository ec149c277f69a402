"""Millions of states. The inventory runs are cold: each starts a process and compiles."""

import json
import subprocess
import sys
import time
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np
from scipy import special

import softdp
from benchmarks import engine, models, peers
from benchmarks.harness import Row, peak_bytes
from softdp import problems


def from_events(life: int) -> float:
    """De Moor's problem with lead time 2 and LIFO issue, written as a user would."""
    space = softdp.TupleSpace(*[11] * (life + 1))

    def step(chances: jax.Array, state: jax.Array, order: jax.Array, demand: jax.Array) -> tuple:
        transit, *stock = space.decode(state)
        unmet, left = demand, []
        for units in stock:
            left.append(jnp.maximum(units - unmet, 0))
            unmet = jnp.maximum(unmet - units, 0)
        cost = 3 * order + 5 * unmet + 7 * left[-1] + sum(left[:-1])
        return space.encode(order, transit, *left[:-1]), -cost, chances[demand]

    chances = np.diff(special.gammainc(4, np.arange(100) + 0.5), prepend=0, append=1)
    mdp = softdp.from_events(step, space.size, 11, 101, 0.99, params=chances)
    return float(softdp.solve(mdp, tol=1e-4).value[0])


def structured(life: int) -> float:
    return float(softdp.solve(problems.inventory(life, 2), tol=1e-4).value[0])


def mdpax(life: int) -> float:
    from mdpax.problems.perishable_inventory.de_moor_single_product import (
        DeMoorSingleProductPerishable,
    )
    from mdpax.solvers.value_iteration import ValueIteration

    problem = DeMoorSingleProductPerishable(max_useful_life=life, lead_time=2, issue_policy="lifo")
    solver = ValueIteration(problem, gamma=0.99, epsilon=1e-4, verbose=0)
    values = solver.solve(max_iterations=5000).values
    # It stops on the span, which leaves the values off by a constant; one more step gives it.
    before, after = float(values[0]), float(solver.solve(max_iterations=1).values[0])
    return before + (after - before) / 0.01


def cold(function: str, life: int) -> dict[str, float]:
    command = [sys.executable, "-m", "benchmarks.large", function, str(life)]
    return json.loads(subprocess.check_output(command, text=True).splitlines()[-1])


def suite(scale: str) -> Iterator[Row]:
    life = 1 if scale == "tiny" else 4
    ours, truth = cold("from_events", life), structured(life)
    peer: tuple = None, None
    if scale == "cpu" and peers.installed("mdpax"):
        theirs = cold("mdpax", life)
        assert abs(theirs["value"] - truth) < 1e-3
        peer = "mdpax", theirs["seconds"]
    work = f"inventory from_events, {11 ** (life + 1):,} states, cold"
    yield Row(
        work, ours["seconds"], abs(ours["value"] - truth), 2e-4, *peer, 20, {"peak GB": ours["GB"]}
    )
    if scale == "tiny":
        return
    ours = cold("structured", 5)
    notes = {"peak GB": ours["GB"], "targets": "60 s and 8 GB"}
    work = "problems.inventory, 1,771,561 states, cold"
    yield Row(work, ours["seconds"], abs(ours["value"] + 1529.1247), 1.5e-4, notes=notes)
    table = models.garnet(10**6, 5, 20, 0.99)
    yield engine.single("garnet(1000000, 5, 20, 0.99)", table, 2, ("quantecon",))


if __name__ == "__main__":
    jax.config.update("jax_enable_x64", True)
    start = time.perf_counter()
    value = {f.__name__: f for f in (from_events, structured, mdpax)}[sys.argv[1]](int(sys.argv[2]))
    peak = peak_bytes() / 1e9
    print(json.dumps({"value": value, "seconds": time.perf_counter() - start, "GB": peak}))
