"""These are the ways in which a lane can stop, and the error that reports a failed one."""

import enum
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array


class Status(enum.IntEnum):
    """Why a lane stopped. A result's `status` is an integer array of these codes.

    Attributes:
        CONVERGED: 0. The lane has the accuracy that was asked for.
        MAX_ITER: 1. It reached `max_iter` first.
        DIVERGED: 2. There is no finite solution, or it overflows.
        PRECISION_LIMIT: 3. `tol` is below what the precision can certify. The lane keeps its best
            values and their true bound.
        INVALID: 4. The input was bad, but it was traced, so no error could be raised.
        MULTICHAIN: 5. In `solve_average`, the gain differs between states.
        INFEASIBLE: 6. In `solve_constrained`, no policy keeps to the budgets.

    Example:
        >>> import jax
        >>> import softdp
        >>> solution = jax.jit(softdp.solve)(softdp.problems.forest(), -1.0)
        >>> softdp.Status(int(solution.status)).name
        'INVALID'
    """

    CONVERGED = 0
    MAX_ITER = 1
    DIVERGED = 2
    PRECISION_LIMIT = 3
    INVALID = 4
    MULTICHAIN = 5
    INFEASIBLE = 6


# The same codes in the type of a result's `status`, and one more that no result shows.
CONVERGED, MAX_ITER, DIVERGED, PRECISION_LIMIT, INVALID, MULTICHAIN, INFEASIBLE = map(
    np.int32, Status
)
RUNNING = np.int32(-1)
PAUSED = np.int32(-2)  # the same, for a lane that has left its block to join a fuller one


def first_that_holds(*cases: tuple[Array, np.int32], otherwise: Array | np.int32) -> Array:
    """In each lane, the status of the first (condition, status) whose condition holds."""
    *others, (condition, status) = cases
    chosen = jnp.where(condition, status, otherwise)
    return first_that_holds(*others, otherwise=chosen) if others else chosen


class ConvergenceError(RuntimeError):
    """A solver could not give the answer that was asked for in some lane.

    Args:
        message: Which lane failed first, why, and what to do about it.
        solution: The result so far, if there is one.

    Attributes:
        solution: The last values of every lane, with their statuses and bounds.

    Example:
        >>> import softdp
        >>> try:
        ...     softdp.solve(softdp.problems.forest(), max_iter=1)
        ... except softdp.ConvergenceError as error:
        ...     print(error.solution.converged, error.solution.error_bound.round(1))
        False 36.0
    """

    def __init__(self, message: str, solution: Any = None) -> None:
        super().__init__(message)
        self.solution = solution
