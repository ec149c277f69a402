"""A long solve in rounds, so that its progress can be shown."""

import contextlib
import dataclasses
import math
import threading
from collections.abc import Iterator

import numpy as np
from tqdm import tqdm

from softdp._mdp import MDP, parts_of
from softdp._solution import Solution, Status, report
from softdp._solve import solve
from softdp._solvers.discounted import default_cap

FIRST_ROUND = 2**26  # state-action pairs to back up before the first report
SHORTEST_ROUND = 4  # backups


def solve_in_rounds(
    mdp: MDP, alpha: float, tol: float | None, max_iter: int | None, progress: bool | None
) -> Solution:
    """`solve`, restarted from its last iterate after each report of the error bound.

    At γ = 1 or with a horizon a solve cannot be restarted, so only the time is shown.
    """
    complement = float(parts_of(mdp).complement)
    with _display(progress) as bar:
        if mdp.horizon is not None or complement == 0:
            return solve(mdp, alpha, tol=tol, max_iter=max_iter)
        if max_iter is None:
            max_iter = int(default_cap(np.float64(complement)))
        length = max(FIRST_ROUND // (mdp.num_states * mdp.num_actions), SHORTEST_ROUND)
        value, spent, bound = np.zeros(mdp.num_states, mdp.dtype), 0, math.inf
        while True:
            limit = min(length, max_iter - spent)
            solution = solve(mdp, alpha, tol=tol, init=value, max_iter=limit, strict=False)
            spent += int(solution.iterations)
            before, bound, value = bound, float(solution.error_bound), solution.value
            bar.set_description_str(f"{spent:,} backups, error bound {bound:.2g}", refresh=False)
            bar.update()
            if solution.status != Status.MAX_ITER or spent >= max_iter:
                break
            if not bound < before / 10:  # a restart forgets which method was working
                length *= 2
    return report(dataclasses.replace(solution, iterations=np.int32(spent)), ("value",), True)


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
