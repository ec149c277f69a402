"""The one derivative rule: implicit differentiation of V = TV.

A change in the model moves TV by some b at fixed V, and so moves V by (I − γP_π)⁻¹b. The rule is
itself differentiable and transposable, which gives reverse mode and higher orders.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.custom_derivatives import SymbolicZero

from softdp import _soft
from softdp._arrays import Array, lenient, total
from softdp._batch import batch_of
from softdp._formats.base import Kernel
from softdp._solvers import engine
from softdp._solvers.task import Equations, Plan, Result, Task, expected, future


def invert(
    kernel: Kernel, task: Task, policy: Array, rhs: Array, *, transposed: bool, callbacks: bool
) -> Array:
    """(I − γP_π)⁻¹ rhs or its transpose over a batch, differentiable in every argument."""
    rank, leak = rhs.ndim - 1, task.leak()
    equations = Equations(policy, leak, task.tol)
    rhs = jnp.broadcast_to(rhs, (*batch_of((kernel, equations, rhs), rank), rhs.shape[-1]))

    @lenient
    def system(x: Array) -> Array:
        return x - total(policy * (1 - leak) * expected(kernel, x), rank + 1)

    def matvec(x: Array) -> Array:
        # Going through JAX's derivatives marks the loops in a kernel as linear, so that they
        # can be transposed.
        if transposed:
            return jax.vjp(system, jnp.zeros_like(x))[1](x)[0]
        return jax.linearize(system, jnp.zeros_like(x))[1](x)

    def solver(flipped: bool) -> Callable:
        return lambda _, b: engine.solve_linear(kernel, equations, b, flipped, callbacks)

    return lax.custom_linear_solve(matvec, rhs, solver(transposed), solver(not transposed))


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def fixed_point(plan: Plan, kernel: Kernel, task: Task) -> Result:
    """`engine.solve`, with derivatives of `value` and `gap`."""
    return engine.solve(plan, kernel, task)


def _tangent(function: Callable, primals: Any, tangents: Any) -> Array:
    """The JVP of `function(*primals)`, with no work spent on the arguments that do not move."""
    leaves, tree = jax.tree.flatten(primals)
    moving = {
        place: tangent
        for place, tangent in enumerate(jax.tree.leaves(tangents))
        if not isinstance(tangent, SymbolicZero) and tangent.dtype != jax.dtypes.float0
    }

    def of_moving(changed: dict[int, Array]) -> Array:
        return function(
            *jax.tree.unflatten(tree, [changed.get(i, x) for i, x in enumerate(leaves)])
        )

    return jax.jvp(of_moving, ({place: leaves[place] for place in moving},), (moving,))[1]


@lenient
def _fixed_point_jvp(plan: Plan, primals: tuple, tangents: tuple) -> tuple[Result, Result]:
    kernel, task = primals
    result = fixed_point(plan, kernel, task)
    value = jnp.where(jnp.isfinite(result.value), result.value, 0)
    axis = value.ndim
    policy = _soft.greedy(result.gap, task.alpha[..., None, None], task.log_weights, axis)
    live = True if task.terminal is None else ~task.terminal

    def q_values(kernel: Kernel, task: Task) -> Array:
        return task.rewards + future(kernel, task, value)

    def bonus(_: Kernel, task: Task) -> Array:
        return task.alpha[..., None] * _soft.entropy(policy, task.log_weights, axis)

    direct = _tangent(q_values, primals, tangents)
    # The greedy policy is a maximiser, so its own change does not move the backup.
    push = jnp.where(live, total(policy * direct, axis) + _tangent(bonus, primals, tangents), 0)
    callbacks = plan.method != "value_iteration"
    moved = invert(kernel, task, policy, push, transposed=False, callbacks=callbacks)
    moved = jnp.where(live, moved, 0)
    gap = direct + (1 - task.leak()) * expected(kernel, moved) - moved[..., None]
    gap = jnp.where((result.gap > -jnp.inf) & jnp.asarray(live)[..., None], gap, 0)
    still = np.zeros(result.status.shape, jax.dtypes.float0)
    return result, Result(moved, gap, jnp.zeros_like(result.error_bound), still, still)


fixed_point.defjvp(_fixed_point_jvp, symbolic_zeros=True)
