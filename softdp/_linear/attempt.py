"""One attempt at a system spends a budget on the cheapest solver that makes progress.

A solver that was prepared for the group comes first. Otherwise it sweeps while that converges fast,
then turns to BiCGSTAB, and factorises once the iterations have cost as much as that would. Nothing
here checks the answer.
"""

import functools
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from softdp._backend.kernels import max_norm
from softdp._backend.profile import profile
from softdp._core.arrays import Shape, namespace
from softdp._core.loops import select, when
from softdp._linear import krylov
from softdp._linear.direct import direct_solver, first_price
from softdp._linear.system import Prepared, Request, System
from softdp._transitions.base import Kernel

FEW_SWEEPS = 16  # every attempt gets this many, and BiCGSTAB needs more to beat them
FAST_SWEEP = 0.8  # BiCGSTAB cannot beat sweeps that each shrink the residual by this factor
DAMPING = 0.9  # of the sweeps inside BiCGSTAB
FEWEST_STEPS = 4  # with a smaller budget left, BiCGSTAB is not worth starting
TRIAL_SHARE = 1 / 16  # of a factorisation's known price, which iterating may still try first
FINEST_GOAL = 16  # roundings; no iteration shrinks a residual further in one go


class Effort(NamedTuple):
    """What a lane has learned about the cost of its systems, in the units of `Kernel.cost`."""

    budget: Array  # for the next attempt
    spent: Array
    price: Array  # of a factorisation
    factorised: Array  # so the price is a real one
    prefers_sweeps: Array  # BiCGSTAB has just failed

    @staticmethod
    def none(kernel: Kernel, pairs: Shape, like: Array) -> "Effort":
        """The state before the first system, for (S, A) pairs. `like` has one number per lane."""
        zero, (states, actions) = jnp.zeros_like(like), pairs
        price = first_price(kernel, states, len(like) if actions == 1 else 1)
        return Effort(zero, zero, zero + price, zero > 0, zero > 0)


class Attempt(NamedTuple):
    """The outcome of an attempt."""

    x: Array  # [S, L]; in a deflated lane, up to a constant
    ratio: Array  # the residual that is left, relative to b
    finished: Array
    effort: Effort


def sweep_cost(system: System, rhs: Array) -> Array | float:
    """The cost of one application of the chain, for each lane."""
    costs, (states, lanes) = profile().costs, rhs.shape
    work = system.chain.cost * (costs.scatter if system.transposed else 1)
    return work + (costs.vector_entry * states + costs.launch / lanes)


def attempt(system: System, rhs: Array, goal: Array, wanted: Array, effort: Effort) -> Attempt:
    """Try to shrink the residual of `rhs[S, L]` by the factor `goal`, in the wanted lanes."""
    if not system.solvers.prepared:
        return _iterate(system, rhs, goal, wanted, effort)

    def using(prepared: Prepared, old: Attempt) -> Attempt:
        left = ~old.finished
        x = prepared.solve(system, system.project(rhs), goal, left)
        spent = effort.spent + left * prepared.price(system, len(rhs)).astype(rhs.dtype)
        new = Attempt(x, old.ratio, jnp.isfinite(max_norm(x)), effort._replace(spent=spent))
        return select(left, new, old)

    first = Attempt(jnp.zeros_like(rhs), jnp.zeros_like(rhs[0]), ~wanted, effort)
    for prepared in system.solvers.prepared:
        first = when(
            prepared.suits(system) & ~first.finished, functools.partial(using, prepared), first
        )
    left = ~first.finished
    return when(
        left, lambda old: select(left, _iterate(system, rhs, goal, left, effort), old), first
    )


def _iterate(system: System, rhs: Array, goal: Array, wanted: Array, effort: Effort) -> Attempt:
    rhs = system.project(rhs)
    costs, (states, lanes), scale = profile().costs, rhs.shape, max_norm(rhs)
    rhs, wanted = jnp.where(scale > 0, rhs / scale, 0), wanted & (scale > 0)
    goal = jnp.maximum(goal, FINEST_GOAL * jnp.finfo(rhs.dtype).eps)
    # There are enough sweeps between two tests of the residual to cost twice what a test does.
    sweep, test = sweep_cost(system, rhs), costs.test_entry * states + costs.test_launch / lanes
    xp = namespace(sweep)  # if the count is known now, its loop needs no round trips
    sweeps = xp.clip(xp.round(2 * test / sweep), *profile().sweeps)
    sweeps = int(sweeps) if xp is np else sweeps
    step_cost, direct = sweeps * sweep + test, direct_solver(system, states)

    # This is the rule of rent or buy: factorise once iterating has cost about that much.
    least = profile().krylov_steps if system.stride > 1 else FEW_SWEEPS / sweeps
    budget = jnp.maximum(effort.budget, least * step_cost)
    price, factorised = effort.price, effort.factorised
    allowance = jnp.maximum(budget, effort.spent / 2)
    affordable = price <= allowance
    trial = jnp.where(affordable & factorised, TRIAL_SHARE * price, price) if direct else budget
    limit = jnp.minimum(budget, trial) / step_cost

    patience = jnp.where(effort.prefers_sweeps | (limit * sweeps < 2 * FEW_SWEEPS), limit, 0)
    plain, damped = (krylov.preconditioner(system, sweeps, damping) for damping in (1, DAMPING))
    swept, left = krylov.richardson(
        plain, rhs, goal, wanted, patience, FAST_SWEEP**sweeps, system.stride
    )
    onward = wanted & (swept.size > goal) & (swept.steps + FEWEST_STEPS <= limit)
    tried = krylov.bicgstab(damped, swept, left, goal, onward, limit, system.stride)
    helped = tried.size < jnp.maximum(swept.size / 2, goal)
    x, ratio, _ = select(helped, tried, swept)
    failed = ~helped & (tried.steps - swept.steps > FEW_SWEEPS)
    spent = effort.spent + tried.steps * step_cost

    if direct is not None:
        asking = wanted & (ratio > goal) & affordable

        def factorise(state: tuple) -> tuple:
            weights = system.choice.weights()
            answer, quoted = direct(Request(weights, rhs, system.deflated, asking, goal, allowance))
            solved = asking & jnp.isfinite(max_norm(answer))
            done = select(solved, (answer, 0 * ratio, spent + quoted), state[:3])
            return (*done, jnp.where(asking, quoted, price), factorised | solved)

        state = x, ratio, spent, price, factorised
        x, ratio, spent, price, factorised = when(asking, factorise, state)
    effort = select(wanted, Effort(budget, spent, price, factorised, failed), effort)
    return Attempt(x * scale, jnp.where(wanted, ratio, 0), ~wanted | (ratio <= goal), effort)
