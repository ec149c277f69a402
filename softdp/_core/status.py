"""These are the ways in which a lane can stop, and the error that reports a failed one."""

import enum
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array


class Status(enum.IntEnum):
    """Why a lane stopped. Results hold these as an integer array."""

    CONVERGED = 0
    MAX_ITER = 1
    DIVERGED = 2  # there is no finite solution, or it overflows
    PRECISION_LIMIT = 3  # `tol` is below what the precision can certify
    INVALID = 4  # bad input that was traced, so that no error could be raised
    MULTICHAIN = 5  # `solve_average` only: the gain differs between states
    INFEASIBLE = 6  # `solve_constrained` only: no policy keeps to the budgets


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
    """Some lane failed. `solution` holds the last iterate of every lane, with status and bound."""

    def __init__(self, message: str, solution: Any = None) -> None:
        super().__init__(message)
        self.solution = solution
