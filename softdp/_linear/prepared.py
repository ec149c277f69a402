"""Two direct solvers do most of their work once for a group, and little for each system.

`Ordered` eliminates a sparse chain with little fill-in, under any policy. `Inverted` serves lanes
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
    product,
    scalar_loop,
    scatter_add,
    take,
    unfused,
    with_entry,
)
from softdp._backend.profile import profile
from softdp._core.loops import anywhere
from softdp._linear import banded, ordering
from softdp._linear.direct import dense_price
from softdp._linear.ordering import FILL_PER_STATE, STEPS_PER_STATE, Ordering
from softdp._linear.system import System, raised_diagonal, system_matrix
from softdp._transitions.base import Kernel

MOST_ENTRIES = 64  # for each state; a longer table takes more time to add up than to eliminate
MANY_LANES = 16  # these repay ordering any graph that is laid out in a plane, and not only a chain
LEAST_LEAK = 2.0**10  # roundings; below this, float32 loses too many digits of the pivots
TYPICAL_SWEEPS = 64  # what an iterative solve costs, if the chain mixes fast
INVERSION = 4  # an inverse costs this many factorisations


@dataclasses.dataclass(frozen=True)
class Ordered:
    """Gaussian elimination in an order from the host, which only a CPU runs fast."""

    plan: Ordering

    @staticmethod
    def of(
        kernel: Kernel, shape: tuple[int, ...], lanes: int, leak: Array, transposed: bool
    ) -> "Ordered | None":
        """For lanes with `(S, A)` pairs and these least leaks, unless the rows are too long."""
        states, actions = shape
        assert kernel.entries is not None
        entries = jax.eval_shape(kernel.entries)[0].size
        if entries > MOST_ENTRIES * states:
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

        reach = 2 * math.sqrt(states) if lanes >= MANY_LANES else banded.BAND
        precise = leak.dtype == np.float64 or leak.min() > LEAST_LEAK * jnp.finfo(leak.dtype).eps
        hopeful = anywhere((kernel.bandwidth() <= reach) & jnp.asarray(precise))
        return Ordered(
            lax.platform_dependent(cpu=lambda: lax.cond(hopeful, ask, declined), default=declined)
        )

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
class Inverted:
    """The inverse of one lane's matrix, which a whole block then multiplies."""

    weights: Array  # [S, A, 1]
    deflated: Array  # [1]
    inverse: Array  # [S, S]

    @staticmethod
    def pays(kernel: Kernel, states: int, lanes: int) -> bool:
        """Whether this is cheaper than iterating, for this many right-hand sides."""
        each = states**2 * profile().costs.dense_entry_in_block
        shared = INVERSION * dense_price(kernel, states) / lanes
        return lanes > 1 and shared + each < TYPICAL_SWEEPS * kernel.cost(lanes)

    @staticmethod
    def of(kernel: Kernel, weights: Array, deflated: Array) -> "Inverted":
        matrix = system_matrix(kernel, weights[..., 0], deflated[0])
        # LAPACK stores columns, so it is the transpose that it can invert without a copy.
        return Inverted(weights, deflated, jnp.linalg.inv(unfused(matrix).T).T)

    def suits(self, system: System) -> Array:
        same = (system.choice.weights() == self.weights).all()
        return same & (system.deflated == self.deflated).all()

    def price(self, system: System, states: int) -> Array:
        return jnp.asarray(states**2 * profile().costs.dense_entry_in_block)

    def solve(self, system: System, rhs: Array, goal: Array, wanted: Array) -> Array:
        return product(self.inverse.T if system.transposed else self.inverse, rhs)
