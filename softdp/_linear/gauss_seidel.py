"""A nearly acyclic model is swept state by state, with successors first.

One such sweep solves an acyclic model, where plain sweeps would need as many as it is deep. Only a
CPU runs this fast; see `scalar_loop`.
"""

import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from softdp._backend.kernels import entry, from_host, max_norm, scalar_loop, with_entry
from softdp._backend.profile import profile
from softdp._linear.system import System
from softdp._transitions.base import Kernel

MOST_SWEEPS = 128
TRIAL_SWEEPS, LEAST_GAIN = 16, 16  # sweeps that gain less than this in so many are given up
TYPICAL_SWEEPS = 8  # for the price


def pattern_of(kernel: Kernel) -> tuple[Array, Array]:
    """The graph of a sparse kernel, as the host's searches take it."""
    assert kernel.entries is not None
    pairs, successors, probs = kernel.entries()
    return jnp.asarray(pairs), jnp.where(probs > 0, successors, -1)


@dataclasses.dataclass(frozen=True)
class GaussSeidel:
    """The order of a kernel's entries, of which the first `length` are in use."""

    order: Array
    length: Array

    @staticmethod
    def of(kernel: Kernel, shape: tuple[int, ...], wanted: Array) -> "GaussSeidel":
        """Ask the host, for `(S, A)` pairs. The length is 0 if the model is not nearly acyclic."""
        from softdp._linear import topology  # SciPy's graph module takes long to import

        def ask() -> tuple[Array, Array]:
            pattern = pattern_of(kernel)
            order = functools.partial(topology.sweep_order, np.array(shape))
            return from_host(order, (pattern[0], jnp.int32(0)), *pattern)

        def declined() -> tuple[Array, Array]:
            return jnp.zeros(jax.eval_shape(pattern_of, kernel)[0].shape, np.int32), jnp.int32(0)

        return GaussSeidel(
            *lax.platform_dependent(cpu=lambda: lax.cond(wanted, ask, declined), default=declined)
        )

    def suits(self, system: System) -> Array:
        return (self.length > 0) & (not system.transposed)

    def price(self, system: System, states: int) -> Array:
        return TYPICAL_SWEEPS * profile().costs.scalar_step * self.length

    def solve(self, system: System, rhs: Array, goal: Array, wanted: Array) -> Array:
        weights = system.choice.weights()
        x, done = self._iterate(
            system.kernel, lax.add, None, weights, rhs, rhs, goal * max_norm(rhs), wanted
        )
        return jnp.where(done, system.project(x), jnp.nan)

    def maximise(
        self,
        kernel: Kernel,
        rewards: Array,
        weights: Array,
        floor: Array,
        goal: Array,
        wanted: Array,
    ) -> Array:
        """`[S, L]` values near V = max(floor, r + weights · PV), unless the sweeps are too slow.

        They stop once they change V by less than `goal`, relative to its size.
        """
        rewards, weights = jnp.broadcast_arrays(rewards, weights)
        floor = jnp.maximum(floor, jnp.where(weights == 0, rewards, -jnp.inf).max(1))
        start = jnp.where(floor > -jnp.inf, floor, 0)
        return self._iterate(kernel, lax.max, rewards, weights, floor, start, goal, wanted)[0]

    def _iterate(
        self,
        kernel: Kernel,
        join: Callable[[Array, Array], Array],
        rewards: Array | None,
        weights: Array,
        base: Array,
        start: Array,
        goal: Array,
        wanted: Array,
    ) -> tuple[Array, Array]:
        """Iterate x = join(base, join over actions of r + weights · Px), lane by lane."""
        assert kernel.entries is not None
        pairs, successors, probs = map(jnp.asarray, kernel.entries())
        actions, nothing = np.int32(weights.shape[1]), 0.0 if rewards is None else -np.inf

        def one(lane: tuple) -> tuple[Array, Array]:
            rewards, weights, base, start, goal, wanted = lane

            def step(i: Array, state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
                x, row, best = state
                here = entry(self.order, i)
                pair = entry(pairs, here)
                after = jnp.where(
                    i + 1 < self.length, entry(pairs, entry(self.order, i + 1)), -actions
                )
                row += entry(probs, here) * entry(x, entry(successors, here))
                q = entry(weights, pair) * row
                q = q if rewards is None else q + entry(rewards, pair)
                best, state_of = (
                    jnp.where(after != pair, join(best, q), best),
                    lax.div(pair, actions),
                )
                closes = lax.div(after, actions) != state_of
                # Until its last entry, a state writes to a spare place.
                place = jnp.where(closes, state_of, len(base))
                x = with_entry(x, place, join(entry(base, state_of), best))
                return x, jnp.where(after != pair, 0, row), jnp.where(closes, nothing, best)

            def sweep(state: tuple) -> tuple:
                old, count, mark, _, _ = state
                zero = jnp.zeros((), old.dtype)
                x = scalar_loop(self.length, step, (old, zero, zero + nothing))[0]
                change = max_norm((x - old)[:-1])
                done = change <= (goal if rewards is None else goal * max_norm(x[:-1]))
                trial = count % TRIAL_SWEEPS == 1
                slow = (trial & ~(change * LEAST_GAIN <= mark)) | (count >= MOST_SWEEPS)
                return x, count + 1, jnp.where(trial, change, mark), done, done | slow

            first = jnp.append(start, 0), 0, jnp.full_like(goal, jnp.inf), ~wanted, ~wanted
            x, _, _, done, _ = lax.while_loop(lambda state: ~state[-1], sweep, first)
            return x[:-1], done

        lanes = len(wanted)
        flat = jax.tree.map(lambda x: x.reshape(-1, x.shape[-1]), (rewards, weights, base, start))
        flat = jax.tree.map(lambda x: jnp.broadcast_to(x, (len(x), lanes)).T, flat)
        x, done = lax.map(one, (*flat, jnp.broadcast_to(goal, lanes), wanted))
        return x.T, done
