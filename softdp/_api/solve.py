"""`solve` gives the optimal values and policy of a batch of models."""

import functools

import jax
from numpy.typing import ArrayLike

from softdp._api.options import Alpha, Options, lane_options, task, temperatures
from softdp._api.risk import as_solved, grown, with_outcomes
from softdp._api.risk_errors import TABLE_SHARE, with_table_errors
from softdp._backend.batching import raise_rank
from softdp._core.arrays import lenient
from softdp._model.arrays import ModelArrays
from softdp._model.mdp import MDP, arrays_of
from softdp._model.results import NUMBERS, Solution, from_start, report
from softdp._regularisers.base import Regulariser
from softdp._regularisers.shannon import SHANNON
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
    regulariser: Regulariser = SHANNON,
    risk: ArrayLike = 0.0,
) -> Solution:
    """Find the optimal values and policy of a model, with a proved bound on their error.

    It solves V = α log Σ w exp(Q/α), where Q = r + γPV and w are the action weights. At α = 0 that
    is the ordinary V = max Q. It works under `jit`, `vmap` and `scan`, and has derivatives of every
    order.

    Args:
        mdp: The model, or a batch of models.
        alpha: `[...]` temperatures ≥ 0, which broadcast against the model's batch axes. They may be
            `PerState`, and with a horizon `PerStep`.
        tol: `[...]`. A lane stops once `error_bound <= tol`. By default, each state is accurate to
            10⁻⁹ (in float32, 10⁻⁴) of the rewards that it collects, however large other values are.
        method: `"auto"`, `"value_iteration"` or `"policy_iteration"`.
        init: `[..., S]` values to start from. They change the time taken, not the answer.
        max_iter: `[...]`, the most backups for a lane. By default, each pass of the solver may
            take 200/(1 − γ), kept between 2,000 and 10⁷.
        strict: If False, a lane that did not converge gives its last values, with their status and
            bound, in place of an error or NaN. Bad input is never excused.
        regulariser: The bonus that α multiplies: `Shannon`, `Tsallis` or your own `Regulariser`.
        risk: `[...]`, θ in Q = −(γ/θ) log Σ P exp(−θ(r/γ + V)), where r is the reward of each
            outcome. Above 0 it is averse to risk, and below 0 it seeks risk.

    Returns:
        A `Solution` with `value` of shape `[..., S]`, `q` and `policy` of shape `[..., S, A]`, and
        an `error_bound` and a `status` for each lane.

    Raises:
        ValueError: If the input is bad. Under `jit`, the lane is `INVALID` and NaN instead.
        ConvergenceError: If a lane fails. Under `jit`, read the lane's `status` instead.
        TooLargeError: If the result does not fit in the device's memory.

    Example:
        >>> import softdp
        >>> solution = softdp.solve(softdp.problems.forest(), alpha=1.0)
        >>> print(f"{solution.value[0]:.2f}", solution.action, solution.error_bound < 1e-3)
        26.40 [0 0 0] True
    """
    if method not in engine.METHODS:
        listed = ", ".join(map(repr, engine.METHODS))
        raise ValueError(f"method must be one of {listed}, got {method!r}")
    arrays_of(mdp)
    options = lane_options(
        mdp, alpha, tol=tol, max_iter=max_iter, init=init, regulariser=regulariser, risk=risk
    )
    model = arrays_of(as_solved(mdp, options.risk is not None))
    return report(solve_arrays(method, model, options), NUMBERS, strict, model, tol is not None)


@functools.partial(jax.jit, static_argnums=0)
def solve_arrays(method: str, model: ModelArrays, options: Options) -> Solution:
    """`solve`, between the checks of its arguments and the report of its failures."""
    given = model
    states, rank, own = model.rewards.shape[-2], options.alpha.ndim, options
    log_weights = (model if model.horizon is None else model.with_time()).log_weights
    if options.risk is not None:
        model = with_outcomes(model)
        if model.rewards.shape[-2] > states:
            by_state = options.alphas is not None and options.alphas.shape[-1] > 1
            alphas = grown(options.alphas, -1, 0.0) if by_state else options.alphas
            own = options._replace(init=grown(options.init, -1, 0.0), alphas=alphas)
        if options.tol is not None and model.outcomes is not None:
            own = own._replace(tol=(1 - TABLE_SHARE) * options.tol)
    operator, settings = task(model, own)
    if model.horizon is None:
        result = fixed_point(Plan(method, model.criteria), operator, settings)
    else:
        result = engine.solve_horizon(operator, settings, model.horizon, None)[0]
    if options.risk is not None:
        result = with_table_errors(result, model, options)
    alpha = temperatures(options, result.status, model.horizon is not None)
    value, advantage = result.value[..., :states], result.advantage[..., :states, :]
    certified = result.error_bound, result.iterations, result.status
    return Solution(
        *certified,
        advantage,
        alpha,
        raise_rank(log_weights, rank - model.rank),
        options.regulariser,
        value,
        from_start(given, value),
        _loop_state=result.loop_state(),
    )
