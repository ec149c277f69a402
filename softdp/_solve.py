"""`solve`: the optimal values and policy of a batch of models."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from softdp._arrays import Array, as_array, concrete, lenient, pad_rank, widen
from softdp._batch import raise_rank
from softdp._checks import Checks, common_batch, require_memory, shaped
from softdp._mdp import MDP, parts_of
from softdp._parts import Parts
from softdp._solution import Solution, report
from softdp._solvers import engine
from softdp._solvers.derivative import fixed_point
from softdp._solvers.methods import METHODS
from softdp._solvers.task import Plan, Task


def solve(
    mdp: MDP,
    alpha: Any = 0.0,
    *,
    tol: Any = None,
    method: str = "auto",
    init: Any = None,
    max_iter: Any = None,
    strict: bool = True,
) -> Solution:
    """Solve V = α log Σ w exp(Q/α), or V = max Q at α = 0, with a proof of the error.

    Works under `jit`, `vmap`, `scan` and every order of differentiation.

    Args:
        mdp: the model, or a batch of them.
        alpha: `[...]` temperatures ≥ 0, which broadcast against the model's batch axes.
        tol: stop once `error_bound <= tol`. By default, stop at an accuracy relative to the
            values (1e-10 in float64, 1e-6 in float32), or where rounding ends progress.
        method: "auto", "value_iteration" or "policy_iteration".
        init: `[..., S]` values to start from. They change the time taken, not the answer.
        max_iter: the most backups for a lane. By default 200/(1 − γ), from 2,000 to 10⁷.
        strict: if False, return the last iterate of a lane that did not converge.

    Raises:
        ValueError: for bad input. If it is traced, the lane is `INVALID` and NaN instead.
        ConvergenceError: if a lane fails. If that is traced, see the lane's `status` instead.
    """
    if method not in METHODS:
        raise ValueError(f"method must be one of {', '.join(map(repr, METHODS))}, got {method!r}")
    plan = plan_for(parts_of(mdp), method)
    return solve_as(plan, mdp, alpha, strict, tol=tol, max_iter=max_iter, init=init)


@lenient
def solve_as(plan: Plan, mdp: MDP, alpha: Any, strict: bool = True, **options: Any) -> Solution:
    """`solve`, with a plan that was made while the discount was still concrete."""
    solution = _solve(plan, parts_of(mdp), lane_options(mdp, alpha, **options))
    return report(solution, ("value",), strict)


def plan_for(parts: Parts, method: str) -> Plan:
    """Leave the solver for γ = 1 out of the program if γ is known not to need it."""
    complement = concrete(parts.complement)
    return Plan(method, parts.horizon is None and (complement is None or not complement.all()))


def lane_options(
    mdp: MDP,
    alpha: Any,
    *,
    tol: Any = None,
    max_iter: Any = None,
    init: Any = None,
    **batches: tuple[int, ...],
) -> dict[str, Array]:
    """Check a solver's arguments, and give them all the same number of batch axes.

    `batches` names the batch shapes of any further arguments. The result feeds `Task.of`.
    """
    checks, dtype = Checks(), mdp.dtype
    options = {"alpha": checks.alpha(alpha, dtype).astype(dtype)}
    if tol is not None:
        tol = widen(as_array("tol", tol), dtype)
        checks.refuse("tol", ~(tol > 0), tol, "is {}; it must be positive")
        options["tol"] = tol.clip(max=np.finfo(dtype).max).astype(dtype)
    if max_iter is not None:
        max_iter = widen(as_array("max_iter", max_iter), dtype)
        checks.refuse("max_iter", ~(max_iter >= 1), max_iter, "is {}; it must be at least 1")
        options["max_iter"] = max_iter.clip(1, 2**30).astype(np.int32)
    batches |= {name: x.shape for name, x in options.items()}
    if init is not None:
        init = shaped("init", init, (mdp.num_states,))
        if mdp.horizon is None:  # backward induction has no use for a starting point
            options["init"] = checks.finite("init", init, dtype, 1).astype(dtype)
            batches["init"] = init.shape[:-1]
    batch = common_batch(mdp=mdp.batch_shape, **batches)
    if 0 in batch:
        raise ValueError(f"the batch is empty: its shape is {batch}")
    options["valid"] = checks.valid

    # Under the caller's `jit`, a Q that is never read is never stored.
    traced = any(isinstance(x, jax.core.Tracer) for x in (*options.values(), mdp._parts.rewards))
    entries = math.prod(batch) * (mdp.horizon or 1) * mdp.num_states
    require_memory(
        entries * (1 if traced else 1 + mdp.num_actions) * dtype.itemsize,
        f"the result, for {math.prod(batch):,} lanes of {mdp.num_states:,} states,",
        "softdp.sweep runs a large grid in chunks.",
    )
    return {name: pad_rank(x, len(batch) + (name == "init")) for name, x in options.items()}


def aligned(parts: Parts, options: dict[str, Array]) -> tuple[Parts, Task]:
    """The model with the options' number of batch axes, and the task of solving it."""
    parts = raise_rank(parts, options["alpha"].ndim - parts.discount.ndim)
    if parts.horizon is not None:
        options = {**options, "init": parts.final_value}
    return parts, Task.of(parts, **options)


@functools.partial(jax.jit, static_argnums=0)
def _solve(plan: Plan, parts: Parts, options: dict[str, Array]) -> Solution:
    parts, task = aligned(parts, options)
    log_weights = parts.log_weights
    if parts.horizon is None:
        result = fixed_point(plan, parts.kernel, task)
    else:
        result = engine.solve_horizon(parts.kernel, task, parts.horizon, None)
        log_weights = None if log_weights is None else log_weights[..., None, :, :]
    alpha = jnp.broadcast_to(task.alpha, result.status.shape)
    return Solution(*result[2:], result.gap, alpha, log_weights, result.value)
