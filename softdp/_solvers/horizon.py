"""A finite horizon: backward induction, differentiated by JAX itself."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from softdp import _soft
from softdp._arrays import Array
from softdp._solution import Status
from softdp._solvers.block import Block, Iterate
from softdp._solvers.krylov import norm
from softdp._solvers.task import Result


def solve(block: Block, horizon: int, policy: Array | None) -> Result:
    """Optimal values, or those of a `[T or 1, S, A, L]` policy. Time is the results' first axis."""
    task, zero = block.task, block.zeros()

    def step(state: tuple[Iterate, Array], time: Array) -> tuple[tuple[Iterate, Array], tuple]:
        at, error = state
        ahead = block.ahead(at.rest)
        advantage = block.advantage(at, ahead)
        if policy is not None:
            now = policy[jnp.minimum(time, len(policy) - 1)]
            residual = _soft.policy_value(now, advantage, task.alpha, task.log_weights, 1)
            size = (1 + block.actions / 4) * norm(_soft.expectation(now, jnp.abs(advantage), 1))
        else:
            if task.log_weights is None:
                residual = block.residual(at, ahead)
            else:  # even at α = 0, the weights are part of the derivative in α
                residual = block.soft_max(advantage)
            size = norm(residual)
        new = Iterate.centred(at.offset, at.rest + residual)
        stored = 3 * new.radius + size + 6 * block.most_leak * at.magnitude()
        error = (1 - block.least_leak) * error + block.rounding(at.radius, size)
        error = lax.stop_gradient(error + block.roundoff * stored)
        tie = 2 * block.noise(at, size) if policy is None else -jnp.inf
        value, gap = block.finish(new.offset + new.rest, advantage - residual[:, None], tie)
        return (new, error), (value, gap, error + 2 * block.roundoff * new.magnitude())

    last = Iterate.centred(
        zero, block.zeros(block.states) + (0 if task.init is None else task.init)
    )
    state = (last, 3 * block.roundoff * last.magnitude())
    value, gap, errors = lax.scan(jax.checkpoint(step), state, jnp.arange(horizon), reverse=True)[1]
    # The sum of the errors is itself rounded, once a step.
    bound = lax.stop_gradient(errors.max(0)) * (1 + 4 * horizon * block.roundoff)
    status = block.per_lane(Status.CONVERGED, np.int32)
    if task.tol is not None:
        status = jnp.where(bound > task.tol, np.int32(Status.PRECISION_LIMIT), status)
    status = jnp.where(jnp.isfinite(bound), status, np.int32(Status.DIVERGED))
    status = jnp.where(task.valid, status, np.int32(Status.INVALID))
    bound = jnp.where(jnp.isfinite(bound), bound, jnp.inf)
    return Result(value, gap, bound, block.per_lane(horizon, np.int32), status)
