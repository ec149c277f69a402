"""`solve_average` maximises the long-run reward per step."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import ArrayLike

from softdp._api.options import Alpha, Options, lane_options, task, temperatures
from softdp._core.arrays import as_array, lenient
from softdp._core.checks import Checks
from softdp._core.records import record
from softdp._model.arrays import ModelArrays
from softdp._model.construction import DISCOUNTS
from softdp._model.mdp import MDP, arrays_of
from softdp._model.results import Greedy, report
from softdp._regularisers.base import Regulariser
from softdp._regularisers.shannon import SHANNON
from softdp._solvers.derivative import fixed_point
from softdp._solvers.task import Plan

ROUNDED_EXIT = 8  # epsilons; an `exit_prob` computed as 1 − Σ P may be this far from 0


@record
class AverageSolution(Greedy):
    """The result of `solve_average`, which solves gain + bias = T(bias) without discounting.

    Attributes:
        gain: `[...]`. The optimal gain of every state is within `error_bound` of it.
        bias: `[..., S]`, relative values, with the first state's at 0.
    """

    gain: Array
    bias: Array


@lenient
def solve_average(
    mdp: MDP,
    alpha: Alpha = 0.0,
    *,
    tol: ArrayLike | None = None,
    max_iter: ArrayLike | None = None,
    strict: bool = True,
    regulariser: Regulariser = SHANNON,
) -> AverageSolution:
    """Maximise the average of reward + α · entropy per step. The discount is ignored.

    The arguments are those of `solve`, and `tol` applies to the gain. If the gain differs between
    states, the status is `MULTICHAIN`. Derivatives are implicit, as those of `solve` are.
    """
    model, checks = arrays_of(mdp), Checks()
    if model.horizon is not None:
        raise ValueError("solve_average needs a model without a horizon")
    if model.exit_prob is not None:
        exits = as_array("exit_prob", model.exit_prob)
        ends = (exits > ROUNDED_EXIT * np.finfo(mdp.dtype).eps) & (
            as_array("rewards", model.rewards) > -np.inf
        )
        problem = "is {}, but solve_average needs a model whose episodes never end"
        checks.refuse("exit_prob", ends, exits, problem, 2)
    options = lane_options(mdp, alpha, tol=tol, max_iter=max_iter, regulariser=regulariser)
    options = options._replace(valid=options.valid & checks.valid)
    return report(_solve_average(model, options), ("gain", "bias"), strict)


@jax.jit
def _solve_average(model: ModelArrays, options: Options) -> AverageSolution:
    zero = jnp.zeros_like(model.discount)
    undiscounted: dict[str, Any] = dict.fromkeys(DISCOUNTS)
    undiscounted |= {"discount": zero + 1, "one_minus_discount": zero}
    endless = dataclasses.replace(
        model, exit_prob=None, terminal=None, terminal_value=None, **undiscounted
    )
    operator, settings = task(endless, options)
    result = fixed_point(Plan("auto", ("average",)), operator, settings)
    assert result.gain is not None
    alpha = temperatures(options, result.status, False)
    certified = result.error_bound, result.iterations, result.status
    return AverageSolution(
        *certified,
        result.advantage,
        alpha,
        operator.log_weights,
        options.regulariser,
        result.gain,
        result.value - result.value[..., :1],
    )
