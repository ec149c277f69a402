"""A nearly acyclic model is swept state by state, with successors first.

One such sweep solves an acyclic model, where plain sweeps would need as many as it is deep. Only a
CPU runs this fast; see `scalar_loop`.
"""

__lazy_modules__ = ["softdp._linear"]

import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from softdp._backend.kernels import entry, from_host, max_norm, scalar_loop, take, with_entry
from softdp._backend.profile import profile
from softdp._core.loops import on_cpu_if
from softdp._linear import topology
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
    """A kernel's entries in the order of a sweep. The first `length` are in use.

    Each is one step, which adds to its row's sum. The last of a row joins that to its state's
    result, and the last of a state writes the result.
    """

    pairs: Array
    probs: Array
    successors: Array
    states: Array
    ends_row: Array
    ends_state: Array
    length: Array

    @staticmethod
    def of(kernel: Kernel, shape: tuple[int, ...], wanted: Array) -> "GaussSeidel":
        """Ask the host, for `(S, A)` pairs. The length is 0 if the model is not nearly acyclic."""

        def ask() -> tuple[Array, ...]:
            pattern, actions = pattern_of(kernel), shape[1]
            function = functools.partial(topology.sweep_order, np.array(shape))
            order, length = from_host(function, (pattern[0], jnp.int32(0)), *pattern)
            pairs, successors, probs = (take(x, order) for x in kernel.entries())  # type: ignore[misc]
            after = jnp.where(jnp.arange(len(pairs)) + 1 < length, jnp.roll(pairs, -1), -1)
            ends = after != pairs, after // actions != pairs // actions
            return pairs, probs, successors, pairs // actions, *ends, length

        def declined() -> tuple[Array, ...]:
            pairs, _, probs = jax.eval_shape(kernel.entries)  # type: ignore[arg-type]
            none = jnp.zeros(pairs.shape, np.int32)
            return (
                none,
                jnp.zeros(probs.shape, probs.dtype),
                none,
                none,
                none > 0,
                none > 0,
                jnp.int32(0),
            )

        return GaussSeidel(*on_cpu_if(wanted, ask, declined))

    def suits(self, system: System) -> Array:
        return (self.length > 0) & (not system.transposed)

    def price(self, system: System, states: int) -> Array:
        return TYPICAL_SWEEPS * profile().costs.scalar_step * self.length

    def solve(self, system: System, rhs: Array, goal: Array, wanted: Array) -> Array:
        weights = system.choice.weights()
        x, done = self._iterate(lax.add, None, weights, rhs, rhs, goal * max_norm(rhs), wanted)
        return jnp.where(done, system.project(x), jnp.nan)

    def maximise(
        self,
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
        return self._iterate(lax.max, rewards, weights, floor, start, goal, wanted)[0]

    def _iterate(
        self,
        join: Callable[[Array, Array], Array],
        rewards: Array | None,
        weights: Array,
        base: Array,
        start: Array,
        goal: Array,
        wanted: Array,
    ) -> tuple[Array, Array]:
        """Iterate x = join(base, join over actions of r + weights · Px), lane by lane."""
        nothing = 0.0 if rewards is None else -np.inf

        def one(lane: tuple) -> tuple[Array, Array]:
            rewards, weights, base, start, goal, wanted = lane
            factors = self.probs * take(weights, self.pairs)
            paid = None if rewards is None else take(rewards, self.pairs)

            def step(i: Array, carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
                x, row, result = carry
                state, ends_row, last = (
                    entry(y, i) for y in (self.states, self.ends_row, self.ends_state)
                )
                row += entry(factors, i) * entry(x, entry(self.successors, i))
                whole = row if paid is None else row + entry(paid, i)
                result = jnp.where(ends_row, join(result, whole), result)
                new = jnp.where(last, join(result, entry(base, state)), entry(x, state))
                return (
                    with_entry(x, state, new),
                    jnp.where(ends_row, 0, row),
                    jnp.where(last, nothing, result),
                )

            def sweep(state: tuple) -> tuple:
                old, count, mark, _, _ = state
                zero = jnp.zeros((), old.dtype)
                x = scalar_loop(self.length, step, (old, zero, zero + nothing))[0]
                change = max_norm(x - old)
                done = change <= (goal if rewards is None else goal * max_norm(x))
                trial = count % TRIAL_SWEEPS == 1
                slow = (trial & ~(change * LEAST_GAIN <= mark)) | (count >= MOST_SWEEPS)
                return x, count + 1, jnp.where(trial, change, mark), done, done | slow

            first = start, 0, jnp.full_like(goal, jnp.inf), ~wanted, ~wanted
            x, _, _, done, _ = lax.while_loop(lambda state: ~state[-1], sweep, first)
            return x, done

        lanes = len(wanted)
        flat = jax.tree.map(lambda x: x.reshape(-1, x.shape[-1]), (rewards, weights, base, start))
        flat = jax.tree.map(lambda x: jnp.broadcast_to(x, (len(x), lanes)).T, flat)
        x, done = lax.map(one, (*flat, jnp.broadcast_to(goal, lanes), wanted))
        return x.T, done
