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

    It also has `policy`, `log_policy`, `action`, `entropy`, `iterations`, `status` and `converged`,
    as a `Solution` does.

    Attributes:
        gain: `[...]`, the optimal reward and bonus per step.
        bias: `[..., S]`, how much more each state collects in all than the first state does.
        error_bound: `[...]`. The optimal gain of every state is within this of `gain`.

    Example:
        >>> import softdp
        >>> average = softdp.solve_average(softdp.problems.forest())
        >>> print(f"{average.bias[2]:.2f}", average.action)
        7.60 [0 0 0]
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
    """Maximise the long-run average of reward + α · entropy per step.

    The model's discount is ignored. The result is differentiable, as that of `solve` is.

    Args:
        mdp: A model, or a batch of models, whose episodes never end.
        alpha: `[...]` temperatures ≥ 0, as in `solve`.
        tol: `[...]`, the largest `error_bound` of the gain to accept.
        max_iter: `[...]`, the most backups for a lane.
        strict: If False, a lane that did not converge gives its last result, as in `solve`.
        regulariser: The bonus that α multiplies, as in `solve`.

    Returns:
        An `AverageSolution` with `gain` of shape `[...]` and `bias` of shape `[..., S]`.

    Raises:
        ValueError: If the input is bad, or the model has a horizon or can end.
        ConvergenceError: If a lane fails, as it does with the status `MULTICHAIN` if the gain
            differs between states. Under `jit`, read the lane's `status` instead.

    Example:
        >>> import softdp
        >>> print(softdp.solve_average(softdp.problems.forest()).gain.round(2))
        3.24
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
