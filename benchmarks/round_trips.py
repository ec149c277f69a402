"""The accelerator's programs are run on this device, against budgets of round trips and steps."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

import softdp
from benchmarks import models
from benchmarks.counter import Tally, as_accelerator, count
from benchmarks.harness import Row, once
from softdp import problems

TOL = 1e-6


class Work(NamedTuple):
    name: str
    function: Callable[[softdp.MDP], Any]
    mdp: softdp.MDP
    round_trips: float = np.inf
    steps: float = np.inf
    traffic: float = np.inf  # in backups of all lanes


def solving(alpha: Any, tol: float | None = TOL) -> Callable[[softdp.MDP], Any]:
    return lambda mdp: softdp.solve(mdp, alpha, tol=tol, strict=False).value


def temperatures(count: int) -> np.ndarray:
    return np.geomspace(1e-3, 10, count)


def works(scale: str) -> Iterator[Work]:
    side, chain, lanes = (5, 300, 8) if scale == "tiny" else (50, 5000, 4096)
    grid, even = models.grid(side, 0.99).mdp(), np.full((side**2, 4), 0.25)
    yield Work(f"grid({side},.99), α=0.1", solving(0.1), grid, 100, 1000)
    yield Work(f"queue({chain},.9999)", solving(0.0), models.queue(chain, 0.9999).mdp(), 200, 2000)
    if scale == "tiny":
        return
    for alpha in (0.0, 1.0):
        yield Work(f"grid({side},.99), α={alpha:g}", solving(alpha), grid, 100, 1000)
    yield Work(f"the same, {lanes:,} α", solving(temperatures(lanes)), grid, 200, 2000, 50)
    yield Work(f"replacement({chain})", solving(0.0), problems.replacement(chain), 200, 2000)
    yield Work("queue(100000,.9999)", solving(0.0), models.queue(100_000, 0.9999).mdp(), 1000)
    yield Work("replacement(100000)", solving(0.0), problems.replacement(100_000), 1000)
    for name, mdp in [
        ("savings(60,7) as an operator", problems.savings(60, 7, structured=True)),
        ("inventory(3)", problems.inventory(3)),
    ]:
        yield Work(f"{name}, 256 α", solving(temperatures(256)), mdp, 100, 400)

    def gradient(mdp: softdp.MDP) -> jax.Array:
        return jax.grad(lambda r: solving(0.1)(mdp.replace(rewards=r)).mean())(mdp.rewards)

    for name, function, mdp in [
        ("gradient on the grid", gradient, grid),
        ("evaluate on the grid", lambda mdp: softdp.evaluate(mdp, even, 0.1, tol=TOL).value, grid),
        ("occupancy on the grid", lambda mdp: softdp.occupancy(mdp, even), grid),
        ("the grid at γ=1", solving(0.0), models.grid(side, 1.0).mdp()),
        (
            "solve_average on queue(5000)",
            lambda mdp: softdp.solve_average(mdp, tol=TOL).gain,
            models.queue(chain, 0.9).mdp(),
        ),
    ]:
        yield Work(name, function, mdp)


def traffic(work: Work, tally: Tally, lanes: int) -> float:
    """What the kernels gathered, in backups of all the lanes."""
    value = np.zeros(work.mdp.num_states)
    return tally.gathered / lanes / count(softdp.q_values, work.mdp, value)[1].gathered


def against(number: int, budget: float) -> str:
    if budget == np.inf:
        return str(number)
    return f"{number} (budget {budget}: {'met' if number <= budget else 'MISSED'})"


def suite(scale: str) -> Iterator[Row]:
    for work in works(scale):
        expected = np.asarray(jax.jit(work.function)(work.mdp))
        with as_accelerator():
            seconds, (result, tally) = once(lambda work=work: count(work.function, work.mdp))
            notes = {
                "round trips": against(tally.round_trips, work.round_trips),
                "serial steps": against(tally.steps, work.steps),
            }
            if work.traffic < np.inf:
                backups = round(traffic(work, tally, len(expected)))
                notes["gathers, in backups of all lanes"] = against(backups, work.traffic)
        error = np.abs(result - expected).max() / max(1, np.abs(expected).max())
        yield Row(f"{work.name}, compiled and run", seconds, float(error), 2 * TOL, notes=notes)
