"""Two direct solvers do most of their work once for a group, and little for each system.

`Ordered` eliminates a sparse chain with little fill-in, under any policy. `Factorised` serves lanes
that differ only in their right-hand sides, as one policy with many rewards does.
"""

import dataclasses
import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from softdp._backend.kernels import (
    entry,
    from_host,
    materialised,
    scalar_loop,
    scatter_add,
    take,
    with_entry,
)
from softdp._backend.profile import profile
from softdp._core.loops import anywhere, on_cpu_if, only_if
from softdp._linear import banded, ordering
from softdp._linear.direct import dense_price
from softdp._linear.ordering import FILL_PER_STATE, STEPS_PER_STATE, Ordering
from softdp._linear.system import System, raised_diagonal, system_matrix
from softdp._transitions.base import Kernel

MOST_ENTRIES = 64  # for each state; a longer table takes more time to add up than to eliminate
MOST_STATES = 2**13  # for each lane; the steps take more room than the model, even if unused
MANY_LANES = 16  # these repay ordering any graph that is laid out in a plane, and not only a chain
LEAST_LEAK = 2.0**10  # roundings; below this, float32 loses too many digits of the pivots
FAST_SWEEPS, SLOW_SWEEPS = 64, 1024  # what an iterative solve costs, by how fast the chain mixes


@dataclasses.dataclass(frozen=True)
class Ordered:
    """Gaussian elimination in an order from the host, which only a CPU runs fast."""

    plan: Ordering

    @staticmethod
    def of(
        kernel: Kernel, shape: tuple[int, ...], lanes: int, leak: Array, transposed: bool
    ) -> "Ordered | None":
        """For lanes with `(S, A)` pairs and these least leaks, unless the model is too large."""
        states, actions = shape
        assert kernel.entries is not None
        entries = jax.eval_shape(kernel.entries)[0].size
        if entries > MOST_ENTRIES * states or states > MOST_STATES * lanes:
            return None
        shapes = Ordering(
            *(
                jax.ShapeDtypeStruct(x, np.int32)
                for x in [[entries], [states * STEPS_PER_STATE, 4], []]
            )  # type: ignore[arg-type]
        )

        def declined() -> Ordering:
            unread = jax.tree.map(lambda x: jnp.empty(x.shape, x.dtype), shapes)
            return unread._replace(length=jnp.int32(-1))

        def ask() -> Ordering:
            pairs, successors, probs = kernel.entries()  # type: ignore[misc]
            rows = jnp.asarray(pairs) // actions
            ends = rows, jnp.where(probs > 0, successors, rows)
            order = functools.partial(ordering.order, states)
            return from_host(order, shapes, *ends[:: -1 if transposed else 1])

        local = (
            is_planar(kernel, states) if lanes >= MANY_LANES else kernel.bandwidth() <= banded.BAND
        )
        precise = leak.dtype == np.float64 or leak.min() > LEAST_LEAK * jnp.finfo(leak.dtype).eps
        hopeful = anywhere(local & jnp.asarray(precise))
        return Ordered(on_cpu_if(hopeful, ask, declined))

    def suits(self, system: System) -> Array:
        return jnp.asarray(self.plan.length) >= 0

    def price(self, system: System, states: int) -> Array:
        return profile().costs.scalar_step * (self.plan.slots.size + jnp.asarray(self.plan.length))

    def solve(self, system: System, rhs: Array, goal: Array, wanted: Array) -> Array:
        assert system.kernel.entries is not None
        pairs, _, probs = system.kernel.entries()
        states, lanes = rhs.shape
        weights, diagonal = system.choice.weights(), raised_diagonal(system.deflated, rhs.dtype)

        def one(lane: Array) -> Array:
            x = jnp.concatenate([jnp.full(states, diagonal[lane]), rhs[:, lane]])
            x = jnp.pad(x, (0, FILL_PER_STATE * states))
            amounts = take(weights.reshape(-1, lanes), (pairs, lane)) * probs
            x = _run(self.plan, scatter_add(x, self.plan.slots, -amounts))
            return x[states : 2 * states] / x[:states]

        if lanes == 1:
            return system.project(one(jnp.int32(0))[:, None])
        listed = jnp.nonzero(wanted, size=lanes)[0].astype(np.int32)
        solve = lambda i, x: x.at[listed[i]].set(one(listed[i]))  # noqa: E731
        return system.project(lax.fori_loop(0, wanted.sum(), solve, jnp.zeros_like(rhs.T)).T)


@jax.custom_batching.sequential_vmap
def _run(plan: Ordering, x: Array) -> Array:
    def step(i: Array, x: Array) -> Array:
        d, a, b, p = jnp.unstack(entry(jnp.asarray(plan.steps), i))
        return with_entry(x, d, entry(x, d) - entry(x, a) * entry(x, b) / entry(x, p))

    return scalar_loop(plan.length, step, x)


@dataclasses.dataclass(frozen=True)
class Factorised:
    """The dense LU of one lane's matrix, which a whole block then uses."""

    weights: Array  # [S, A, 1]; −1 if iterating was judged to be cheaper
    deflated: Array  # [1]
    factors: tuple[Array, Array]

    @staticmethod
    def saving[T: (float, Array)](kernel: Kernel, states: int, lanes: int, sweeps: T) -> T:
        """What this saves for each of so many right-hand sides, if they would need these sweeps."""
        each = states**2 * profile().costs.dense_entry_in_block
        return sweeps * kernel.cost(lanes) - dense_price(kernel, states) / lanes - each  # type: ignore[operator]

    @staticmethod
    def of(kernel: Kernel, weights: Array, deflated: Array, lanes: int) -> "Factorised":
        states = len(weights)
        sweeps = jnp.where(is_planar(kernel, states), SLOW_SWEEPS, FAST_SWEEPS)
        pays = anywhere(Factorised.saving(kernel, states, lanes, sweeps) > 0)

        def factorise() -> tuple[Array, Array]:
            # LAPACK stores columns, so it is the transpose that it can factorise without a copy.
            matrix = materialised(system_matrix(kernel, weights[..., 0], deflated[0]))
            return jax.scipy.linalg.lu_factor(matrix.T)

        return Factorised(jnp.where(pays, weights, -1), deflated, only_if(pays, factorise))

    def suits(self, system: System) -> Array:
        same = (system.choice.weights() == self.weights).all()
        return same & (system.deflated == self.deflated).all()

    def price(self, system: System, states: int) -> Array:
        return jnp.asarray(states**2 * profile().costs.dense_entry_in_block)

    def solve(self, system: System, rhs: Array, goal: Array, wanted: Array) -> Array:
        return self.inverse(rhs, system.transposed)

    def inverse(self, rhs: Array, transposed: bool = False) -> Array:
        """The solutions for `[S, L]` right-hand sides."""
        return materialised(jax.scipy.linalg.lu_solve(self.factors, rhs, trans=int(not transposed)))


def is_planar(kernel: Kernel, states: int) -> Array:
    """Whether moves are as short as those in a grid, so that the chain mixes slowly."""
    return jnp.asarray(kernel.bandwidth() <= 2 * math.sqrt(states))
