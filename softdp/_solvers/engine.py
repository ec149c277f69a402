"""The solvers' entry points, over broadcast batches: every leaf leads with the same batch axes."""

import functools
import math

import jax
import jax.numpy as jnp

from softdp._arrays import Array, stored, total
from softdp._batch import Group, absorbs_vmap, batch_of, map_groups
from softdp._formats.base import Kernel, Policy
from softdp._loops import select, when
from softdp._solvers import average, continuation, discounted, episodic, horizon, linear
from softdp._solvers.block import Block, evenly_leaking
from softdp._solvers.krylov import norm
from softdp._solvers.task import Equations, Plan, Result, Task


def lane_bytes(pairs: Array) -> int:
    return math.prod(pairs.shape[-2:]) * pairs.dtype.itemsize


def _solve_block(plan: Plan, kernel: Kernel, task: Task, aim: Array | float = 1.0) -> Result:
    block = Block(kernel, task)
    valid, undiscounted = block.per_lane(task.valid, bool), task.complement == 0
    result = discounted.solve(block, plan, valid & ~undiscounted, aim)
    if not plan.undiscounted:
        return result
    wanted, callbacks = valid & undiscounted, plan.method != "value_iteration"
    return when(
        wanted, lambda old: select(wanted, episodic.solve(block, wanted, callbacks), old), result
    )


def solve(plan: Plan, kernel: Kernel, task: Task) -> Result:
    """The fixed point of every lane."""

    @absorbs_vmap
    def batched(kernel: Kernel, task: Task) -> Result:
        # If the model is a constant of the caller's program, XLA would spend long folding it.
        kernel, task = stored((kernel, task))
        rank, size = task.alpha.ndim, lane_bytes(task.rewards)
        models = math.prod(batch_of(kernel, rank))
        solve_block = functools.partial(_solve_block, plan._replace(models=models))
        others = batch_of((kernel, task._replace(alpha=None, valid=None)), rank)
        swept = tuple(axis for axis in range(rank) if others[axis] == 1)
        if math.prod(task.alpha.shape[axis] for axis in swept) >= continuation.FEWEST:
            sweep = functools.partial(continuation.solve, solve_block=solve_block)
            return map_groups(sweep, kernel, task, rank, size, swept)
        return map_groups(lambda group: group.run(solve_block), kernel, task, rank, size)

    return batched(kernel, task)


def solve_horizon(kernel: Kernel, task: Task, steps: int, policy: Array | None) -> Result:
    """Backward induction, optimal or under a `[..., T or 1, S, A]` policy."""

    def solve_block(kernel: Kernel, fields: tuple[Task, Array | None]) -> Result:
        return horizon.solve(Block(kernel, fields[0], fields[1]), steps, fields[1])

    def run(group: Group) -> Result:
        return group.run(solve_block)

    return map_groups(run, kernel, (task, policy), task.alpha.ndim, lane_bytes(task.rewards))


def solve_average(kernel: Kernel, task: Task) -> average.Average:
    """The gain and bias of every lane."""

    @absorbs_vmap
    def batched(kernel: Kernel, task: Task) -> average.Average:
        rank, size = task.alpha.ndim, lane_bytes(task.rewards)
        return map_groups(
            lambda group: group.run(average.solve), *stored((kernel, task)), rank, size
        )

    return batched(kernel, task)


def solve_linear(
    kernel: Kernel, equations: Equations, rhs: Array, transposed: bool, callbacks: bool
) -> Array:
    """x with (I − γP_π)x = rhs, or the transpose. A lane that fails its check is NaN."""

    def solve_block(kernel: Kernel, fields: tuple[Equations, Array]) -> Array:
        (policy, leak, tol), rhs = fields
        lanes = max(x.shape[-1] for x in jax.tree.leaves(fields))
        rhs = jnp.broadcast_to(rhs, (len(rhs), lanes))
        leaks = total(policy * leak, 1) + jnp.zeros_like(rhs)
        least = leaks.min(0)
        weights = Policy.of(policy * (1 - leak) + jnp.zeros(lanes, rhs.dtype))
        even = evenly_leaking(least, leaks.max(0))
        system = linear.System(
            kernel, weights, rhs, even, transposed=transposed, callbacks=callbacks
        )
        size = norm(rhs)
        wanted = (size > 0) & jnp.isfinite(size + least)
        effort = linear.no_effort(kernel, len(rhs), least)
        x, solved, _ = linear.solve_checked(system, rhs, least, wanted, effort, tol)
        return jnp.where(solved, x, jnp.where((rhs == 0).all(0), 0, jnp.nan))

    @absorbs_vmap
    def batched(kernel: Kernel, fields: tuple[Equations, Array]) -> Array:
        kernel, fields = stored((kernel, fields))
        rank, size = fields[1].ndim - 1, lane_bytes(fields[0].policy)
        return map_groups(lambda group: group.run(solve_block), kernel, fields, rank, size)

    return batched(kernel, (equations, rhs))
