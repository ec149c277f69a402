"""The command runs a long solve in rounds, so that it can show its progress."""

import contextlib
import dataclasses
import math
import threading
from collections.abc import Iterator
from typing import Any

import numpy as np
from tqdm import tqdm

from softdp._api.solve import solve
from softdp._core.arrays import AnyArray
from softdp._core.status import Status
from softdp._model.mdp import MDP, arrays_of
from softdp._model.results import NUMBERS, Solution, report
from softdp._solvers.criteria.discounted import default_max_iter

FIRST_ROUND = 2**26  # state-action pairs to back up before the first report
SHORTEST_ROUND = 4  # backups
LEAST_GAIN = 10  # a round that divides the error bound by less than this was too short


def solve_with_progress(
    mdp: MDP,
    alpha: float,
    tol: float | None,
    max_iter: int | None,
    progress: bool | None,
    **objective: Any,
) -> Solution:
    """`solve`, restarted from its last iterate after each report of the error bound.

    At γ = 1 or with a horizon a solve cannot be restarted, so only the time is shown.
    """
    one_minus_discount = float(arrays_of(mdp).one_minus_discount.min())
    with _display(progress) as bar:
        if mdp.horizon is not None or one_minus_discount == 0:
            return solve(mdp, alpha, tol=tol, max_iter=max_iter, **objective)
        usual = default_max_iter(np.float64(one_minus_discount))  # type: ignore[arg-type]
        length = max(FIRST_ROUND // (mdp.num_states * mdp.num_actions), SHORTEST_ROUND)
        value: AnyArray = np.zeros(mdp.num_states, mdp.dtype)
        spent, bound = 0, math.inf
        while True:
            limit = length if length < usual else None  # the last round has the solver's own limit
            limit = limit if max_iter is None else min(length, max_iter - spent)
            solution = solve(
                mdp, alpha, tol=tol, init=value, max_iter=limit, strict=False, **objective
            )
            spent += int(solution.iterations)
            before, bound, value = bound, float(solution.error_bound), solution.value
            bar.set_description_str(f"{spent:,} backups, error bound {bound:.2g}", refresh=False)
            bar.update()
            if solution.status != Status.MAX_ITER or limit is None or spent == max_iter:
                break
            if not bound < before / LEAST_GAIN:  # a restart forgets which method was working
                length *= 2
    # The count stays on the host, where it is printed.
    solution = dataclasses.replace(solution, iterations=np.int32(spent))  # type: ignore[arg-type]
    return report(solution, NUMBERS, True, has_tol=tol is not None)


@contextlib.contextmanager
def _display(progress: bool | None) -> Iterator[tqdm]:
    """A line whose clock runs on while the solver does not return."""
    stop = threading.Event()
    with tqdm(
        desc="solving",
        bar_format="{desc} [{elapsed}]",
        disable=None if progress is None else not progress,
        delay=0 if progress else 1,
        mininterval=0,
        miniters=0,
    ) as bar:

        def tick() -> None:
            while not stop.wait(1):
                bar.update(0)

        clock = threading.Thread(target=tick, daemon=True)
        clock.start()
        try:
            yield bar
        finally:
            stop.set()
            clock.join()
