"""Refinement keeps the large entries of a linear system's answer from blurring the small ones.

A checked solve errs in proportion to the largest entry. So the entries that are large against that
error are then held fixed, and the next pass corrects the others, from a residual that rounding has
hardly touched. If the corrections do not shrink, the precision cannot resolve the answer.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from softdp._backend.kernels import materialised, max_norm, total
from softdp._core.loops import loop, when
from softdp._core.precision import precision
from softdp._linear.attempt import Effort
from softdp._linear.solve import LOOSEST_GOAL, NOISE, solve
from softdp._linear.system import Solvers, System
from softdp._transitions.base import Choice, Kernel

WORST_SHARE = 1 / 4  # of a correction that its error is taken to be; the next pass would show more


class Accuracy(NamedTuple):
    """How well to solve a system."""

    relative: Array  # the error to aim for
    dynamic_range: Array  # an entry up to this many times below the largest is as accurate
    uses: Array | None = None  # [S, L]: Σ uses · |x| is as accurate too, however small it is


class Equations(NamedTuple):
    """(I − G)x = rhs for L lanes, and how well to solve it."""

    weights: Array  # [S, A, L]: those of G, which are γ(1 − exit_prob)π
    leak: Array  # [S, L]: 1 − Σ weights, with all its digits
    deflated: Array
    rhs: Array  # [S, L]
    accuracy: Accuracy


def solve_by_state(
    kernel: Kernel, equations: Equations, solvers: Solvers, transposed: bool
) -> Array:
    """The `[S, L]` solutions of the equations or their transposes, and NaN in a lane that fails."""
    weights, leaks, deflated, rhs, (accuracy, dynamic_range, uses) = equations
    figures, leak, size = precision(rhs.dtype), leaks.min(0), max_norm(rhs)
    noise, allowed = NOISE * figures.roundoff, accuracy * (figures.promise / figures.aim)
    # The range is centred on 1, so that neither end of it leaves the floating-point numbers.
    dynamic_range = jnp.minimum(dynamic_range, 1 / jnp.finfo(rhs.dtype).tiny)
    rhs = jnp.where(size > 0, rhs / size, 0) * jnp.sqrt(dynamic_range)

    def residual(x: Array, held: Array) -> Array:
        def apply(v: Array) -> Array:
            return leaks * v - total(weights * kernel.expected_change(v), 1)

        left = rhs - (jax.vjp(apply, jnp.zeros_like(x))[1](x)[0] if transposed else apply(x))
        left -= jnp.where(deflated & (leak == 0), x.mean(0), 0)
        if transposed:  # a deflated lane's total is right already, so only move mass
            shares = jnp.abs(x) / jnp.abs(x).sum(0)
            left -= jnp.where(deflated & ~held.any(0), left.sum(0) * shares, 0)
        return jnp.where(held, 0, left)

    def body(state: tuple) -> tuple:
        x, todo, held, goal, last, effort, failed, active = state
        choice = Choice.of(jnp.where(held[:, None], 0, weights))
        system = System(kernel, choice, deflated & ~held.any(0), solvers, transposed)
        goal = jnp.clip(goal, noise, LOOSEST_GOAL)
        change, level, passed, effort = solve(system, todo, leak, goal, active, effort)
        x = jnp.where(active & ~held, x + (change + level), x)

        moved, whole = system.norm(change), system.norm(x)
        lifetime = jnp.where(leak > 0, 1 / leak, whole / system.norm(rhs))
        error = jnp.clip(noise * lifetime, goal, WORST_SHARE) * moved + noise * jnp.abs(level)
        floor = whole / dynamic_range
        if uses is not None:  # `fmin` drops the NaN of a lane that uses nothing
            floor = jnp.fmin(floor, materialised(uses * jnp.abs(x)).sum(0) / uses.max(0))
            floor = jnp.maximum(floor, jnp.finfo(x.dtype).tiny / figures.roundoff)
        own = jnp.where(held, jnp.inf, jnp.maximum(jnp.abs(x), floor))
        held, smallest = allowed * own >= error, materialised(own).min(0)
        unsettled, shrinks = allowed * smallest < error, error < last / 2
        stuck = unsettled & ~shrinks & (moved > figures.worst_linear_error * whole)
        failed |= active & (~passed | stuck)
        active &= unsettled & shrinks & ~failed
        if uses is not None:  # an entry within the error may be exactly 0
            x = jnp.where(active & ~held & held.any(0) & (jnp.abs(x) < error), 0, x)
        todo = when(active, lambda _: residual(x, held), todo)
        return x, todo, held, allowed * smallest / error / 2, error, effort, failed, active

    zero, failed = jnp.zeros_like(size), ~jnp.isfinite(size + leak)
    goal = zero + jnp.minimum(accuracy, allowed / dynamic_range / 2)
    effort, nothing = Effort.none(kernel, weights.shape[:2], zero), jnp.zeros_like(rhs)
    state = nothing, rhs, nothing > 0, goal, zero + jnp.inf, effort, failed, (size > 0) & ~failed
    x, *_, failed, _ = loop(lambda state: state[-1], body, state)
    return jnp.where(failed & (size != 0), jnp.nan, x / jnp.sqrt(dynamic_range) * size)
