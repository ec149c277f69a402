"""These are the solvers' entry points. They cut a batch into blocks, and pick what runs on each.

Every leaf of their arguments and results leads with the same number of batch axes.
"""

import functools
import math
from collections.abc import Callable

import chex
import jax
import jax.numpy as jnp
from jax import Array

from softdp._backend.batching import absorbs_vmap, batch_of
from softdp._backend.blocks import Group, map_groups
from softdp._backend.kernels import materialised, total
from softdp._backend.profile import profile
from softdp._core.arrays import Shape
from softdp._core.loops import select, when
from softdp._core.status import INVALID, RUNNING
from softdp._expectations.mean import Expectation
from softdp._linear.elimination import by_inverse
from softdp._linear.refinement import Accuracy, Equations, solve_by_state
from softdp._linear.system import Solvers
from softdp._solvers import horizon
from softdp._solvers.bellman import BellmanOperator
from softdp._solvers.continuation import halving, turns
from softdp._solvers.continuation.directions import Direction, directions_of
from softdp._solvers.criteria import average, discounted, undiscounted
from softdp._solvers.leaks import Leaks
from softdp._solvers.methods.adaptive import Adaptive
from softdp._solvers.methods.guarded import Guarded
from softdp._solvers.methods.modified import ModifiedPolicyIteration
from softdp._solvers.methods.policy_iteration import PolicyIteration
from softdp._solvers.methods.value_iteration import ValueIteration
from softdp._solvers.preparation import axes_for_host, head_starts, prepared, shared_axes, started
from softdp._solvers.task import Plan, Result, Settings
from softdp._transitions.base import Kernel

METHODS = ("auto", "value_iteration", "policy_iteration")


def _stages(plan: Plan, operator: BellmanOperator) -> discounted.Stages:
    """The methods that a plan stands for."""
    if not operator.expectation.is_linear and plan.method != "value_iteration":
        *first, (last, _) = _stages(plan, operator._replace(expectation=Expectation()))
        return [*first, (Guarded(last), None)]
    if plan.method == "value_iteration":
        return [(ValueIteration(), None)]
    if plan.method == "policy_iteration" or (plan.solvers.eliminates and not plan.sweeps_first):
        return [(PolicyIteration(plan.solvers), None)]
    modified = ModifiedPolicyIteration(plan.solvers)
    if plan.solvers.eliminates:
        return [(modified, None)]
    return [
        *[(modified, modified.most_backups(operator))] * plan.sweeps_first,
        (Adaptive(plan.solvers), None),
    ]


def _solve_block(plan: Plan, operator: BellmanOperator, settings: Settings) -> Result:
    """Solve each lane under its criterion."""
    spent = 0 if settings.spent is None else settings.spent
    operator, settings = operator.prepared(), started(plan.solvers, operator, settings)

    def under(criterion: str, wanted: Array) -> Result:
        start = Result.unsolved(operator, jnp.where(wanted, RUNNING, INVALID), spent)
        if criterion == "total":
            start = start.with_resting()
            return undiscounted.solve(operator, settings, start, plan.solvers)
        if criterion == "average":
            return average.solve(operator, settings, start, _stages(plan, operator))
        contracts = plan.method == "value_iteration"
        return discounted.solve(operator, settings, start, _stages(plan, operator), contracts)

    if len(plan.criteria) == 1:
        return under(plan.criteria[0], settings.valid)
    endless = settings.valid & (operator.one_minus_discount == 0)
    result = under("discounted", settings.valid & ~endless).with_resting()
    return when(endless, lambda old: select(endless, under("total", endless), old), result)


def _on_block[T](function: Callable[..., T]) -> Callable[[Kernel, tuple], T]:
    """Adapt a function of an operator and further arguments to the form that a `Group` calls."""

    def call(kernel: Kernel, fields: tuple) -> T:
        lanes = max(x.shape[-1] for x in jax.tree.leaves(fields))
        operator, *others = fields
        chex.assert_shape(operator.rewards, (None, None, {1, lanes}))
        spread = functools.partial(jnp.broadcast_to, shape=lanes)
        alpha, leaks = jax.tree.map(spread, (operator.alpha, operator.leaks))
        return function(operator._replace(kernel=kernel, alpha=alpha, leaks=leaks), *others)

    return call


def map_blocks[T](function: Callable[..., T], operator: BellmanOperator, *others: object) -> T:
    """Apply `function(operator, *others)` to every block."""
    return _map_groups(lambda group: group.run(_on_block(function)), operator, others)


def _map_groups[T](
    run: Callable[[Group], T], operator: BellmanOperator, others: tuple, inner: Shape | None = None
) -> T:
    fields, rank = (operator.without_kernel(), *others), operator.alpha.ndim
    return map_groups(run, operator.kernel, fields, rank, operator.lane_bytes(), inner)


def _models(operator: BellmanOperator) -> int:
    """How many different kernels a batch has."""
    return math.prod(batch_of(operator.kernel, operator.alpha.ndim))


def fitted(plan: Plan, operator: BellmanOperator, *others: object) -> Plan:
    """The plan with the linear solvers, and the start, that suit the size of this batch."""
    device, rank, states = profile(), operator.alpha.ndim, operator.rewards.shape[-2]
    work = math.prod(batch_of((operator, others), rank)) * states**3
    small = states <= device.most_eliminated and work <= device.most_elimination_work
    if small or states <= device.always_eliminate:
        sweeps_first = states > device.always_eliminate and work > device.free_elimination_work
        return plan._replace(solvers=Solvers(True, False), sweeps_first=sweeps_first)
    many = _models(operator) >= device.lean_models
    solvers = Solvers(
        False, callbacks=plan.method != "value_iteration" or plan.criteria == ("total",)
    )
    return plan._replace(
        solvers=solvers, sweeps_first=many and operator.one_kernel().cost(1) < device.lean_backup
    )


def continued(
    function: Callable[..., Result],
    plan: Plan,
    operator: BellmanOperator,
    settings: object,
    directions: list[Direction],
    shared: Shape = (),
) -> Result:
    """Apply `function(plan, operator, settings)` to every block, in the order of a continuation."""
    swept = tuple(sorted(axis for direction in directions for axis in direction.axes))
    many = _models(operator) > 1

    def solve_block(plan: Plan, kernel: Kernel, fields: tuple) -> Result:
        return _on_block(functools.partial(function, plan))(kernel, fields)

    def solve_group(group: Group) -> Result:
        ready = plan._replace(solvers=prepared(plan, group, bool(shared), many))
        if not directions:
            return group.run(functools.partial(solve_block, ready))
        order = halving if profile().node_lanes is None else turns
        return order.solve(group, directions, ready, solve_block)

    return _map_groups(solve_group, operator, (settings,), shared or swept or None)


def solve(plan: Plan, operator: BellmanOperator, settings: Settings) -> Result:
    """The fixed point of every lane."""

    @absorbs_vmap
    def batched(operator: BellmanOperator, settings: Settings) -> Result:
        # If the model is a constant of the caller's program, XLA would spend long folding it.
        operator, settings = materialised((operator, settings))
        own = fitted(plan, operator, settings)
        shared = shared_axes(own, operator, settings)
        if not shared and (axes := axes_for_host(own, operator, settings)):
            starts = _map_groups(head_starts, operator, (), axes)
            settings = settings._replace(head_start=starts)
        directions = [] if shared else directions_of(own, operator, settings)
        return continued(_solve_block, own, operator, settings, directions, shared)

    return batched(operator, settings)


def solve_horizon(
    operator: BellmanOperator, settings: Settings, steps: int, policy: Array | None
) -> tuple[Result, Array]:
    """Backward induction, optimal or under a `[..., T or 1, S, A]` policy. It also gives Q."""
    return map_blocks(functools.partial(horizon.solve, steps), operator, settings, policy)


def solve_linear(
    plan: Plan,
    operator: BellmanOperator,
    policy: Array,
    rhs: Array,
    accuracy: Accuracy,
    transposed: bool,
) -> Array:
    """`[..., S]` with (I − γP_π)x = rhs, or its transpose. A lane that fails its check is NaN."""
    averages = "average" in plan.criteria

    def solve_block(
        solvers: Solvers, own: BellmanOperator, policy: Array, rhs: Array, accuracy: Accuracy
    ) -> Array:
        leak = total(policy * own.leak, 1) + own.zeros(1)
        weights, rhs = policy * own.continuation + own.zeros(), rhs + own.zeros()
        if solvers.eliminates and not averages:
            return by_inverse(own.kernel, weights, leak, rhs, transposed)
        leaks = own.leaks if own.exit_prob is None else Leaks.between(leak.min(0), leak.max(0))
        equations = Equations(weights, leak, leaks.uniform | averages, rhs, accuracy)
        return solve_by_state(own.kernel, equations, solvers, transposed)

    @absorbs_vmap
    def batched(operator: BellmanOperator, *others: object) -> Array:
        own = fitted(plan, operator, *others)
        shared = () if averages else shared_axes(own, operator, others)
        many = _models(operator) > 1

        def solve_group(group: Group) -> Array:
            solvers = prepared(own, group, bool(shared), many, transposed)
            return group.run(_on_block(functools.partial(solve_block, solvers)))

        return _map_groups(solve_group, *materialised((operator, others)), shared or None)

    return batched(operator, policy, rhs, accuracy)
