"""Before its blocks run, a group prepares the solvers that all of them can use."""

import math

import jax.numpy as jnp
import numpy as np
from jax import Array

from softdp._backend.batching import batch_of
from softdp._backend.blocks import Group
from softdp._backend.profile import HostCosts
from softdp._core.arrays import Shape
from softdp._core.loops import anywhere, on_cpu_if, when
from softdp._linear import banded
from softdp._linear.direct import first_price, is_on_host, on_host
from softdp._linear.gauss_seidel import GaussSeidel
from softdp._linear.prepared import MANY_LANES, SLOW_SWEEPS, Factorised, Ordered, is_planar
from softdp._linear.system import Request, Solvers
from softdp._solvers.bellman import BellmanOperator
from softdp._solvers.task import Plan, Settings
from softdp._transitions.base import Kernel

SWEEPS_PER_LIFETIME = 20  # of 1/leak steps: about what an iterative solve of a slow chain takes


def _axes_of_one_chain(plan: Plan, operator: BellmanOperator) -> Shape:
    """The batch axes along which only the rewards of one policy may change."""
    rank, actions = operator.alpha.ndim, operator.rewards.shape[-1]
    if (
        actions > 1
        or not operator.expectation.is_linear
        or plan.solvers.eliminates
        or not plan.solvers.callbacks
    ):
        return ()
    chains = operator.kernel, operator.exit_prob
    # A model keeps its discount for every lane of its rewards, so there it may well be shared.
    sizes = zip(
        batch_of(chains, rank), operator.rewards.shape, operator.discount.shape, strict=False
    )
    return tuple(i for i, (chain, paid, kept) in enumerate(sizes) if chain == 1 and kept <= paid)


def shared_axes(plan: Plan, operator: BellmanOperator, others: object) -> Shape:
    """The batch axes over which one policy may be worth one dense factorisation."""
    axes, states = _axes_of_one_chain(plan, operator), operator.rewards.shape[-2]
    batch = batch_of((operator, others), operator.alpha.ndim)
    lanes = math.prod(batch[axis] for axis in axes)
    may_pay = lanes > 1 and Factorised.saving(operator.one_kernel(), states, lanes, SLOW_SWEEPS) > 0
    return axes if may_pay else ()


def axes_for_host(plan: Plan, operator: BellmanOperator, settings: Settings) -> Shape:
    """The same for a sparse one on the host, which may give many rewards a `head_start`."""
    axes, states = _axes_of_one_chain(plan, operator), operator.rewards.shape[-2]
    many = math.prod(operator.rewards.shape[axis] for axis in axes) > 1
    cold = settings.warm_start is None and plan.criteria == ("discounted",)
    return axes if many and cold and is_on_host(operator.one_kernel(), states, plan.solvers) else ()


def head_starts(group: Group) -> Array:
    """`[lanes, S]` values of one chain's lanes, from one LU. They are NaN if iterating is cheaper.

    The group's usual blocks are sized for the cache, and would each factorise anew.
    """
    rewards = group.fields[0].rewards
    states, itemsize = rewards.shape[-2], rewards.dtype.itemsize

    def solve_block(kernel: Kernel, fields: tuple[BellmanOperator]) -> Array:
        operator, rhs = fields[0], fields[0].rewards[:, 0]
        weights = operator.continuation + jnp.zeros_like(operator.rewards)
        zero = jnp.zeros_like(rhs[0])
        same = (weights == weights[..., :1]).all((0, 1))
        sweeps = jnp.minimum(SWEEPS_PER_LIFETIME / operator.leaks.least, SLOW_SWEEPS) + zero
        saved = sweeps * kernel.cost(group.width) - states * HostCosts().guessed_state
        request = Request(weights, rhs, zero > 0, same, zero + jnp.inf, saved)
        pays = (same * saved).sum() > first_price(kernel, states, 1)
        pays &= kernel.bandwidth() > banded.BAND  # `Ordered` is quicker on such a chain
        return on_cpu_if(
            anywhere(pays & is_planar(kernel, states)),
            lambda: on_host(kernel, False, request)[0],
            lambda: jnp.full_like(rhs, jnp.nan),
        )

    return group.widened(states * itemsize).run(solve_block)


def prepared(
    plan: Plan, group: Group, shared: bool, many: bool, transposed: bool = False
) -> Solvers:
    """The solvers for a group, which may be one of `many`, and whose lanes may share a chain."""
    solvers, operator = plan.solvers, group.fields[0]
    if shared:
        first = group.block(np.zeros(1, np.int32))[0]
        weights = first.continuation + jnp.zeros_like(first.rewards)
        return solvers._replace(
            prepared=(Factorised.of(group.kernel, weights, first.leaks.uniform, group.size),)
        )
    # Many models may have as many patterns, and ordering one takes longer than solving it.
    shape, leak = operator.rewards.shape[-2:], operator.leaks.least
    if group.kernels is not None or (many and group.size < MANY_LANES):
        return solvers
    if not is_on_host(group.kernel, shape[0], solvers):
        return solvers
    ready: list = [Ordered.of(group.kernel, shape, group.size, leak, transposed)]
    if "total" in plan.criteria and not transposed:
        ready.append(GaussSeidel.of(group.kernel, shape, anywhere(leak == 0)))
    return solvers._replace(prepared=tuple(x for x in ready if x is not None))


def started(solvers: Solvers, operator: BellmanOperator, settings: Settings) -> Settings:
    """With a shared factorisation, the lanes of its chain start from their answers."""
    if (head := settings.head_start) is not None:
        other = 0 if settings.warm_start is None else settings.warm_start
        return settings._replace(warm_start=jnp.where(jnp.isfinite(head), head, other))
    shared = next((x for x in solvers.prepared if isinstance(x, Factorised)), None)
    if shared is None:
        return settings
    same = (operator.continuation == shared.weights).all((0, 1))

    def solved(cold: Array) -> Array:
        x = shared.inverse(operator.rewards[:, 0])
        x += jnp.where(shared.deflated, x.mean(0) / operator.leaks.least, 0)
        return jnp.where(same & jnp.isfinite(x).all(0), x, cold)

    return settings._replace(warm_start=when(same, solved, jnp.asarray(operator.zeros(1))))
