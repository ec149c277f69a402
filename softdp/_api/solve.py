"""`solve` gives the optimal values and policy of a batch of models."""

import functools

import jax
from numpy.typing import ArrayLike

from softdp._api.options import Alpha, Options, lane_options, task, temperatures
from softdp._core.arrays import lenient
from softdp._model.arrays import ModelArrays
from softdp._model.mdp import MDP, arrays_of
from softdp._model.results import Solution, report
from softdp._regularisers.shannon import Shannon
from softdp._solvers import engine
from softdp._solvers.derivative import fixed_point
from softdp._solvers.task import Plan


@lenient
def solve(
    mdp: MDP,
    alpha: Alpha = 0.0,
    *,
    tol: ArrayLike | None = None,
    method: str = "auto",
    init: ArrayLike | None = None,
    max_iter: ArrayLike | None = None,
    strict: bool = True,
) -> Solution:
    """Solve V = α log Σ w exp(Q/α), or V = max Q at α = 0, with a proof of the error.

    Works under `jit`, `vmap`, `scan` and every order of differentiation.

    Args:
        mdp: the model, or a batch of them.
        alpha: `[...]` temperatures ≥ 0, which broadcast against the model's batch axes. They may
            be `PerState`, and with a horizon `PerStep`.
        tol: stop once `error_bound <= tol`. By default, each state is accurate to 1e-9
            (in float32, 1e-4) of its own scale, however large the values of other states are.
        method: "auto", "value_iteration" or "policy_iteration".
        init: `[..., S]` values to start from. They change the time taken, not the answer.
        max_iter: the most backups for a lane. By default 200/(1 − γ), from 2,000 to 10⁷.
        strict: if False, return the last iterate of a lane that did not converge.

    Raises:
        ValueError: for bad input. If it is traced, the lane is `INVALID` and NaN instead.
        ConvergenceError: if a lane fails. If that is traced, see the lane's `status` instead.
    """
    if method not in engine.METHODS:
        listed = ", ".join(map(repr, engine.METHODS))
        raise ValueError(f"method must be one of {listed}, got {method!r}")
    model = arrays_of(mdp)
    options = lane_options(mdp, alpha, tol=tol, max_iter=max_iter, init=init)
    return report(solve_arrays(method, model, options), ("value",), strict, model)


@functools.partial(jax.jit, static_argnums=0)
def solve_arrays(method: str, model: ModelArrays, options: Options) -> Solution:
    """`solve`, between the checks of its arguments and the report of its failures."""
    operator, settings = task(model, options)
    log_weights = operator.log_weights
    if model.horizon is None:
        result = fixed_point(Plan(method, model.criteria), operator, settings)
    else:
        result = engine.solve_horizon(operator, settings, model.horizon, None)[0]
        log_weights = None if log_weights is None else log_weights[..., None, :, :]
    alpha = temperatures(options, result.status, model.horizon is not None)
    certified = result.error_bound, result.iterations, result.status
    return Solution(*certified, result.advantage, alpha, log_weights, Shannon(), result.value)
