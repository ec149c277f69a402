"""A checked solve repeats attempts on the true residual, until that confirms the answer."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from softdp._core.loops import loop, when
from softdp._core.precision import precision
from softdp._linear.attempt import Attempt, Effort, attempt, sweep_cost
from softdp._linear.elimination import eliminate
from softdp._linear.system import System

PATIENCE = 400  # sweeps for each step of the chain's lifetime, with the tests between them
FEWEST_SWEEPS, MOST_SWEEPS, UNDISCOUNTED_SWEEPS = 2e4, 2e7, 4e5  # the limits of that patience
NOISE = 4  # roundings in a computed residual, typically
STALLED = 64  # a residual that has stopped shrinking passes at this many times its target
LOOSEST_GOAL = 0.1  # an attempt that gains less is not worth its test
BUDGET_GROWTH = 4  # after an attempt that ran out


class Checked(NamedTuple):
    """A solution x + level. Only a deflated lane has a level, which may dwarf its x."""

    x: Array  # [S, L]
    level: Array
    passed: Array
    effort: Effort


def solve(
    system: System,
    rhs: Array,
    leak: Array,
    accuracy: Array | float,
    wanted: Array,
    effort: Effort,
    enough: Array | None = None,
) -> Checked:
    """Solve for `rhs[S, L]`, to a relative error of `accuracy` or to the level of rounding.

    A residual below `enough` passes too. Without that, the caller must tell a singular system from
    one that is nearly so, as refinement does.

    `leak` is the least row sum of I − G in each lane. Where a deflated lane has none, the system is
    that of the long-run average: (I − G)x + mean(x) = rhs.
    """
    noise, eigenvalue = NOISE * precision(rhs.dtype).roundoff, jnp.where(leak > 0, leak, 1.0)
    if system.solvers.eliminates:  # it errs only by rounding, so there is nothing to check
        share = system.deflated / eigenvalue  # of the mean of `rhs`, in that of the solution
        if system.transposed:
            x, solved = eliminate(system, rhs + rhs.mean(0) * share * (leak > 0))
            return Checked(x, 0 * leak, solved, effort)
        x, solved = eliminate(system, system.project(rhs))
        return Checked(x, (rhs + x * (leak > 0)).mean(0) * share, solved, effort)

    start, given = jnp.zeros_like(rhs), system.norm(rhs)
    if system.transposed:  # the total is known, and every correction then sums to 0
        start += jnp.where(system.deflated, rhs.mean(0) / eigenvalue, 0)
    sweeps = jnp.clip(PATIENCE / eigenvalue, FEWEST_SWEEPS, MOST_SWEEPS)
    most = effort.spent + jnp.where(leak > 0, sweeps, UNDISCOUNTED_SWEEPS) * sweep_cost(system, rhs)

    def body(state: tuple) -> tuple:
        (x, _, _, effort), last, finished, active = state
        residual = rhs - system.apply(x)
        size, length = system.norm(system.project(residual)), system.norm(x)
        target = jnp.maximum(accuracy * leak * length, noise * (length + given))
        target = target if enough is None else jnp.maximum(target, enough)
        stalled = finished & (size > last / 2)
        passed = (size <= jnp.where(stalled, STALLED, 1) * target) & wanted
        if enough is not None:  # if the system is singular, a huge x excuses any residual
            passed &= (leak > 0) | (size <= jnp.maximum(given / STALLED, enough))
        active &= (size > target) & ~stalled & (effort.spent < most)
        goal = jnp.minimum(jnp.maximum(target, accuracy * leak * given) / size / 2, LOOSEST_GOAL)
        change, _, finished, effort = when(
            active,
            lambda _: attempt(system, residual, goal, active, effort),
            Attempt(x, goal, finished, effort),
        )
        growth = jnp.where(active & ~finished, BUDGET_GROWTH, 1)
        has_level = system.deflated & (not system.transposed)
        level = jnp.where(has_level, residual.mean(0) / eigenvalue, 0)
        x = jnp.where(active, x + system.project(change), x)
        effort = effort._replace(budget=effort.budget * growth)
        return Checked(x, level, passed, effort), size, finished, active

    never = wanted & False
    state = Checked(start, jnp.zeros_like(given), never, effort), given, never, wanted
    return loop(lambda state: state[-1], body, state)[0]
