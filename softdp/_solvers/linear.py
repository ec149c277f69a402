"""The one linear solver, for (I − G)x = b and its transpose, where G = γP_π.

`correct` makes one attempt within a budget: sweeps while they converge fast, then BiCGSTAB, then
a factorisation once the iterations have cost as much as that would. `solve_checked` repeats it
until the true residual passes.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from softdp._arrays import Array, reducible
from softdp._formats.base import Kernel, Linear, Policy
from softdp._loops import loop, select, when
from softdp._solvers import krylov
from softdp._solvers.block import accuracy
from softdp._solvers.direct import Request, dense_solve, direct_solver, first_price

TINY = 32  # up to this many states, a factorisation is cheaper than deciding against it
FEW_SWEEPS = 16


class Effort(NamedTuple):
    """What a lane has learned about the cost of its systems, in the units of `Kernel.cost`."""

    budget: Array  # for the next attempt
    spent: Array
    price: Array  # of a factorisation
    factorised: Array  # so the price is a real one
    plain: Array  # BiCGSTAB has just failed, so give the whole budget to sweeps


class Correction(NamedTuple):
    x: Array
    ratio: Array  # the residual that is left, relative to b
    finished: Array
    effort: Effort


class System:
    """I − G for each lane of a block. An `even` lane is solved up to a constant."""

    def __init__(
        self,
        kernel: Kernel,
        policy: Policy,
        like: Array,
        even: Array,
        *,
        transposed: bool = False,
        callbacks: bool = True,
    ) -> None:
        self.kernel, self.policy, self.even, self.transposed = kernel, policy, even, transposed
        self.states, lanes = like.shape
        self.direct = direct_solver(kernel, self.states, transposed, callbacks)
        self.chain = chain = kernel.restrict(policy, transposed)
        work = jnp.asarray(chain.cost * (2 if transposed else 1), like.dtype)
        self.sweep_cost = work + 0.2 * self.states + 300 / lanes
        # Enough sweeps between two looks at the residual to make the look cheap.
        look = 2.5 * self.states + 3000 / lanes
        self.sweeps = jnp.clip(jnp.round(2 * look / self.sweep_cost), 1, 8)
        self.round_cost = self.sweeps * self.sweep_cost + look

    def project(self, v: Array) -> Array:
        return v - jnp.where(self.even, reducible(v).mean(0), 0)

    def apply(self, v: Array) -> Array:
        """Gv."""
        return self.chain.using(lambda apply: apply(v))

    def preconditioner(self, damping: float) -> krylov.Preconditioner:
        """Damped sweeps leave no periodic mode in place, which BiCGSTAB could not remove."""

        @jax.jit
        def precondition(v: Array) -> tuple[Array, Array]:
            def run(apply: Linear) -> tuple[Array, Array]:
                def sweep(_: Array, z: Array) -> Array:
                    new = v + apply(z)
                    return new if damping == 1 else z + damping * (new - z)

                # The last sweep is in the same loop as the others, so that it compiles once.
                def repeat(last: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
                    count = jnp.where(last, 1, self.sweeps - 1).astype(np.int32)
                    return state[1], lax.fori_loop(np.int32(0), count, sweep, state[1])

                return lax.fori_loop(0, 2, repeat, (v, damping * v))

            z, following = self.chain.using(run)
            return z, v - self.project(following - z) / damping

        return precondition


def no_effort(kernel: Kernel, states: int, like: Array) -> Effort:
    """The state before the first system. `like` has one number per lane."""
    zero = jnp.zeros_like(like)
    return Effort(zero, zero, zero + first_price(kernel, states), zero > 0, zero > 0)


def correct(system: System, rhs: Array, goal: Array, wanted: Array, effort: Effort) -> Correction:
    """Try to shrink the residual by the factor `goal`, in the lanes that want it."""
    rhs = system.project(rhs)
    if system.states <= TINY:
        solve = jax.vmap(dense_solve, (None, -1, -1, -1, None), -1)
        x = solve(system.kernel, system.policy.weights(), rhs, system.even, system.transposed)
        solved = jnp.isfinite(krylov.norm(x))
        return Correction(jnp.where(solved, x, rhs), 1 - solved.astype(x.dtype), solved, effort)

    scale = krylov.norm(rhs)
    rhs = jnp.where(scale > 0, rhs / scale, 0)
    wanted &= scale > 0
    budget = jnp.maximum(effort.budget, FEW_SWEEPS * system.round_cost / system.sweeps)
    price, factorised = effort.price, effort.factorised
    # Rent or buy: factorise once iterating has cost that much, but still try a little first.
    allowance = jnp.maximum(budget, effort.spent / 2)
    affordable = price <= allowance
    trial = jnp.where(affordable & factorised, price / 16, budget)
    limit = (
        jnp.minimum(jnp.minimum(budget, trial), price if system.direct else jnp.inf)
        / system.round_cost
    )

    patience = jnp.where(effort.plain | (limit * system.sweeps < 2 * FEW_SWEEPS), limit, 0)
    goal = jnp.maximum(goal, 16 * jnp.finfo(rhs.dtype).eps)
    swept, left = krylov.sweep(
        system.preconditioner(1), rhs, goal, wanted, patience, 0.8**system.sweeps
    )
    onward = wanted & (swept.size > goal) & (swept.rounds + 4 <= limit)
    tried = krylov.bicgstab(system.preconditioner(0.9), swept, left, goal, onward, limit)
    helped = tried.size < jnp.maximum(swept.size / 2, goal)
    x, ratio, _ = select(helped, tried, swept)
    failed = ~helped & (tried.rounds - swept.rounds > FEW_SWEEPS)
    spent = effort.spent + tried.rounds * system.round_cost

    if (direct := system.direct) is not None:
        asking = wanted & (ratio > goal) & affordable

        def factorise(state: tuple) -> tuple:
            request = Request(system.policy.weights(), rhs, system.even, asking, allowance)
            answer, quoted = direct(request)
            solved = asking & jnp.isfinite(krylov.norm(answer))
            done = select(solved, (answer, 0 * ratio, spent + quoted), state[:3])
            return (*done, jnp.where(asking, quoted, price), factorised | solved)

        x, ratio, spent, price, factorised = when(
            asking, factorise, (x, ratio, spent, price, factorised)
        )
    effort = select(wanted, Effort(budget, spent, price, factorised, failed), effort)
    return Correction(x * scale, jnp.where(wanted, ratio, 0), ~wanted | (ratio <= goal), effort)


def solve_checked(
    system: System, rhs: Array, leak: Array, wanted: Array, effort: Effort, tol: Array | None = None
) -> tuple[Array, Array, Effort]:
    """Solve to the working accuracy. Also says in which lanes the true residual confirms it.

    `leak` is the least row sum of I − G in each lane. A caller's `tol` loosens the relative
    accuracy, to 1e-7 at most.
    """
    relative: Array = accuracy(rhs.dtype)
    if tol is not None:
        relative = jnp.maximum(relative, jnp.minimum(tol / 10, 1e-7))
    eps = jnp.finfo(rhs.dtype).eps
    # The inverse is bounded by 1/leak: in the maximum norm, or for the transpose in the 1-norm.
    norm = (lambda v: reducible(jnp.abs(v)).sum(0)) if system.transposed else krylov.norm
    start = jnp.zeros_like(rhs)
    if system.transposed:  # the total is known, and every correction then sums to 0
        start += jnp.where(system.even, rhs.mean(0) / leak, 0)
    given = norm(rhs)
    sweeps = jnp.where(leak > 0, jnp.clip(200 / leak, 1e4, 1e7), 2e5)
    most = effort.spent + sweeps * system.round_cost / system.sweeps

    def assess(x: Array) -> tuple[Array, Array, Array]:
        residual = rhs - (x - system.apply(x))
        length = norm(x)
        target = jnp.maximum(relative * leak * length, 2 * eps * (length + given))
        return residual, norm(system.project(residual)), target

    def body(state: tuple) -> tuple:
        x, last, finished, effort, _, active = state
        residual, size, target = assess(x)
        stalled = finished & (size > last / 2)
        # Where nothing leaks the system may be singular, and a huge x then excuses any residual.
        plausible = (leak > 0) | (size <= given / 64)
        passed = (size <= jnp.where(stalled, 64, 1) * target) & plausible
        active &= (size > target) & ~stalled & (effort.spent < most)
        aim = jnp.maximum(target, relative * leak * given)
        goal = jnp.clip(aim / size / 2, 0, 0.1)
        step, _, finished, effort = when(
            active,
            lambda _: correct(system, residual, goal, active, effort),
            Correction(x, goal, finished, effort),
        )
        effort = effort._replace(budget=effort.budget * jnp.where(active & ~finished, 4, 1))
        level = jnp.where(system.even & (not system.transposed), residual.mean(0) / leak, 0)
        x = jnp.where(active, x + system.project(step), x)
        return x, size, finished, effort, (passed, level), active

    never = wanted & False
    state = (start, given, never, effort, (never, given), wanted)
    x, _, _, effort, (passed, level), _ = loop(lambda state: state[-1], body, state)
    return x + level, passed & wanted, effort
