"""Before its blocks run, a group prepares the solvers that all of them can use."""

import math

import jax.numpy as jnp
import numpy as np
from jax import Array

from softdp._backend.batching import batch_of
from softdp._backend.blocks import Group
from softdp._core.arrays import Shape
from softdp._core.loops import anywhere, when
from softdp._linear.direct import is_on_host
from softdp._linear.gauss_seidel import GaussSeidel
from softdp._linear.prepared import MANY_LANES, SLOW_SWEEPS, Factorised, Ordered
from softdp._linear.system import Solvers
from softdp._solvers.bellman import BellmanOperator
from softdp._solvers.task import Plan, Settings


def shared_axes(plan: Plan, operator: BellmanOperator, others: object) -> Shape:
    """The batch axes over which one policy may be worth one factorisation."""
    rank, (states, actions) = operator.alpha.ndim, operator.rewards.shape[-2:]
    if (
        actions > 1
        or operator.risk is not None
        or plan.solvers.eliminates
        or not plan.solvers.callbacks
    ):
        return ()
    batch, chains = batch_of((operator, others), rank), (operator.kernel, operator.exit_prob)
    # A model keeps its discount for every lane of its rewards, so there it may well be shared.
    sizes = zip(
        batch_of(chains, rank), operator.rewards.shape, operator.discount.shape, strict=False
    )
    axes = tuple(i for i, (chain, paid, kept) in enumerate(sizes) if chain == 1 and kept <= paid)
    lanes = math.prod(batch[axis] for axis in axes)
    may_pay = lanes > 1 and Factorised.saving(operator.one_kernel(), states, lanes, SLOW_SWEEPS) > 0
    return axes if may_pay else ()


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
    shared = next((x for x in solvers.prepared if isinstance(x, Factorised)), None)
    if shared is None:
        return settings
    same = (operator.continuation == shared.weights).all((0, 1))

    def solved(cold: Array) -> Array:
        x = shared.inverse(operator.rewards[:, 0])
        x += jnp.where(shared.deflated, x.mean(0) / operator.leaks.least, 0)
        return jnp.where(same & jnp.isfinite(x).all(0), x, cold)

    return settings._replace(warm_start=when(same, solved, jnp.asarray(operator.zeros(1))))
