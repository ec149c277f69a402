"""`solve_average`: the long-run reward per step."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from softdp._arrays import Array, as_array, lenient, record
from softdp._checks import Checks
from softdp._mdp import MDP, parts_of
from softdp._parts import Parts
from softdp._solution import Greedy, report
from softdp._solve import aligned, lane_options
from softdp._solvers import engine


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
    mdp: MDP, alpha: Any = 0.0, *, tol: Any = None, max_iter: Any = None, strict: bool = True
) -> AverageSolution:
    """Maximise the average of reward + α · entropy per step. The discount is ignored.

    The arguments are those of `solve`, and `tol` applies to the gain. If the gain differs between
    states, the status is `MULTICHAIN`. The result cannot be differentiated.
    """
    parts, checks = parts_of(mdp), Checks()
    if parts.horizon is not None:
        raise ValueError("solve_average needs a model without a horizon")
    if parts.exit_prob is not None:
        exits = as_array("exit_prob", parts.exit_prob)
        ends = (exits > 8 * np.finfo(mdp.dtype).eps) & (
            as_array("rewards", parts.rewards) > -np.inf
        )
        problem = "is {}, but solve_average needs a model whose episodes never end"
        checks.refuse("exit_prob", ends, exits, problem, 2)
    options = lane_options(mdp, alpha, tol=tol, max_iter=max_iter)
    options["valid"] = options["valid"] & checks.valid
    endless = dataclasses.replace(parts, exit_prob=None, terminal=None)
    return report(_solve_average(endless, options), ("gain", "bias"), strict)


@jax.jit
def _solve_average(parts: Parts, options: dict[str, Array]) -> AverageSolution:
    parts, task = aligned(parts, options)
    result = engine.solve_average(
        parts.kernel, task._replace(complement=jnp.zeros_like(task.alpha))
    )
    alpha = jnp.broadcast_to(task.alpha, result.gain.shape)
    bias = result.bias - result.bias[..., :1]
    return AverageSolution(*result[3:], result.gap, alpha, parts.log_weights, result.gain, bias)
