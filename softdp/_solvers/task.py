"""These records say what a solver is asked to do, and what it gives back."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from softdp._linear.system import Solvers
from softdp._solvers.bellman import BellmanOperator


class Plan(NamedTuple):
    """What is fixed when a solve is compiled, so that a program holds only what can run."""

    method: str
    criteria: tuple[str, ...]  # those that some lane may need: "discounted", "total" or "average"
    solvers: Solvers = Solvers(eliminates=False, callbacks=False)  # the engine sets the last two
    sweeps_first: bool = False


class Settings(NamedTuple):
    """What each lane asks of its solver. The shapes leave out the batch or lane axes."""

    valid: Array
    tol: Array | None = None
    max_iter: Array | None = None
    warm_start: Array | None = None  # [S]; with a horizon, the final value
    head_start: Array | None = None  # [S]: from a direct solve, and NaN where there was none
    spent: Array | None = None  # backups that went into the warm start
    tightening: Array | None = None  # aim for this share of the tolerance, if a step is needed
    stragglers: Array | None = None  # once this few lanes of a block run, they are `PAUSED`


class Result(NamedTuple):
    """The answer of each lane."""

    value: Array  # [S]; for the long-run average, the bias
    advantage: Array  # [S, A]: Q − V
    error_bound: Array
    iterations: Array
    status: Array
    gain: Array | None = None  # for the long-run average
    # [S]: at γ = 1, the states in which nothing more is collected, or those of a loop that diverges
    resting: Array | None = None

    def with_resting(self) -> "Result":
        """The same result of a block, in the form that γ = 1 needs."""
        return self._replace(resting=jnp.zeros(self.value.shape, bool))

    def loop_state(self) -> Array | None:
        """Over a batch at γ = 1, a state of the loop that made each lane diverge, if one did."""
        return None if self.resting is None else self.resting.argmax(-1)

    @staticmethod
    def unsolved(operator: BellmanOperator, status: ArrayLike, spent: ArrayLike = 0) -> "Result":
        """The result of a block before any work."""
        zero = operator.zeros()
        counts = (jnp.broadcast_to(x, zero.shape).astype(np.int32) for x in (spent, status))
        return Result(operator.zeros(1), operator.zeros(2), zero + jnp.inf, *counts)
