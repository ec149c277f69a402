"""Transitions as K successors for each state and action."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from softdp._arrays import (
    Array,
    as_array,
    namespace,
    pad_rank,
    record,
    scatter_add,
    stored,
    take,
    zeroed,
)
from softdp._batch import on_cpu
from softdp._checks import common_batch, require_memory
from softdp._formats.base import Fault, Format, Rows, normalise_rows

COLUMNS = 24  # successors summed in one fused pass


@record
class Sparse(Format):
    """Successor lists: `next_states[..., S, A, K]`, reached with `probs[..., S, A, K]`.

    A successor may repeat within a row; its probabilities add up. Pad a short row with any valid
    state and probability 0.
    """

    next_states: Array
    probs: Array

    def _arrays(self) -> tuple[Array, Array]:
        return (
            as_array("transitions.next_states", self.next_states),
            as_array("transitions.probs", self.probs),
        )

    def batch_shape(self, states: int, actions: int) -> tuple[int, ...]:
        successors, probs = self._arrays()
        if successors.dtype.kind not in "iu":
            raise ValueError(f"transitions.next_states must be integers, got {successors.dtype}")
        core = probs.shape[-3:]
        if core[:-1] != (states, actions) or core != successors.shape[-3:] or core[-1] == 0:
            raise ValueError(
                f"transitions.next_states and transitions.probs must both have shape "
                f"[..., {states}, {actions}, K] with K >= 1 to match the rewards, got "
                f"{successors.shape} and {probs.shape}"
            )
        return common_batch(next_states=successors.shape[:-3], probs=probs.shape[:-3])

    def floats(self) -> list[Array]:
        return [self._arrays()[1]]

    def normalised(self, states: int, actions: int, dtype: np.dtype) -> tuple[Format, Rows]:
        successors, probs = self._arrays()
        require_memory(
            2 * math.prod(probs.shape) * (dtype.itemsize + 4),
            f"transitions, a Sparse table of shape {probs.shape},",
            "from_events and Operator describe a model without a table.",
        )
        probs, rows = normalise_rows("transitions.probs", probs, dtype)
        bad = (successors < 0) | (successors >= states)
        problem = f"is {{}}; states are numbered 0 to {states - 1}"
        rows.faults.append(Fault("transitions.next_states", bad, successors, problem))
        successors = zeroed(successors, bad).astype(np.int32, copy=False)
        ndim = max(successors.ndim, probs.ndim)
        return Sparse(pad_rank(successors, ndim), pad_rank(probs, ndim)), rows

    def scaled(self, factor: Array | None) -> Any:
        return self if factor is None else Sparse(self.next_states, self.probs * factor[..., None])

    def tabulated(self) -> Any:
        return self

    def _flat(self) -> tuple[Array, Array]:
        width = self.probs.shape[-1]
        return self.next_states.reshape(-1, width), self.probs.reshape(-1, width)

    def expected(self, value: Array) -> Array:
        rows = weighted_rows(*self._flat(), value)
        if self.probs.shape[1] > 1:
            # Fused with what follows, in three dimensions, this runs up to 7× slower on a CPU.
            rows = stored(rows)
        return rows.reshape(*self.probs.shape[:2], -1)

    def spread(self, flow: Array) -> Array:
        # JAX's own transpose scatters column by column, which is four times slower on a CPU.
        (successors, probs), lanes = self._flat(), flow.shape[-1]
        flow = stored(flow.reshape(-1, lanes))
        rows = min(len(flow), max((2**16 if on_cpu() else 2**25) // (probs.shape[1] * lanes), 1))

        def add(i: Array, sums: Array) -> Array:
            start = jnp.minimum(i * rows, len(flow) - rows)  # the last chunk overlaps
            index, weight, amount = (
                lax.dynamic_slice_in_dim(x, start, rows) for x in (successors, probs, flow)
            )
            amount = jnp.where(start + jnp.arange(rows)[:, None] >= i * rows, amount, 0)
            moved = (weight[..., None] * stored(amount)[:, None]).reshape(-1, lanes)
            return scatter_add(sums, index.ravel(), moved)

        zeros = jnp.zeros((len(self.probs), lanes), flow.dtype)
        return lax.fori_loop(0, -(-len(flow) // rows), add, zeros)

    def drift(self, value: Array) -> Array:
        own = jnp.repeat(value, self.probs.shape[1], 0)
        return stored(weighted_rows(*self._flat(), value, own)).reshape(*self.probs.shape[:2], -1)

    def cost(self, lanes: int) -> float:
        return self.probs.size * max(0.35 / lanes, 0.06)

    def bandwidth(self) -> Array:
        stride = len(self.probs) // 16 + 1
        here, after = self.next_states[:-1:stride], self.next_states[1::stride]
        moves = jnp.abs(here - stride * jnp.arange(len(here), dtype=np.int32)[:, None, None])
        # A successor that neighbouring states share, such as a reset, causes little fill-in.
        return jnp.where(here == after, 0, moves).astype(self.probs.dtype).mean()

    def sample(self, key: Array, state: Array, action: Array) -> Array:
        return jax.random.choice(key, self.next_states[state, action], p=self.probs[state, action])

    @property
    def pick(self) -> Callable[[Array], Format]:
        def rows_of(action: Array) -> Format:
            states, actions, _ = self.probs.shape
            pairs = stored(jnp.arange(states, dtype=np.int32) * actions + action)
            return Sparse(*(take(table, pairs)[:, None] for table in self._flat()))

        return rows_of

    @property
    def entries(self) -> Callable[[], tuple[Array, Array, Array]]:
        def flat() -> tuple[Array, Array, Array]:
            states, actions, width = self.probs.shape
            pairs = namespace(self.probs).arange(states * actions, dtype=np.int32).repeat(width)
            return pairs, self.next_states.ravel(), self.probs.ravel()

        return flat


@jax.jit
def weighted_rows(
    successors: Array, probs: Array, value: Array, base: Array | None = None
) -> Array:
    """Σₖ probs[r, k] value[successors[r, k]]: `[R, K]` tables and `[S, L]` values to `[R, L]`.

    A `[R, L]` base is subtracted from the values first.
    The sum is written out, so that no `[R, K, L]` array is ever stored.
    """

    def columns(start: Array, width: int) -> Array:
        index, weight = (lax.dynamic_slice_in_dim(x, start, width, 1) for x in (successors, probs))
        reached = [take(value, index[:, k]) for k in range(width)]
        terms = [
            weight[:, k, None] * (x if base is None else x - base) for k, x in enumerate(reached)
        ]
        return sum(terms[1:], terms[0])

    width = probs.shape[1]
    if width <= COLUMNS:
        return columns(0, width)
    step = COLUMNS // 3 * 2
    passes, first = (width - 1) // step, (width - 1) % step + 1
    return lax.fori_loop(
        0, passes, lambda i, rows: rows + columns(first + i * step, step), columns(0, first)
    )
