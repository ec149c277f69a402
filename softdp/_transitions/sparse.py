"""Sparse transitions list K successors for each state and action."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from softdp._backend.kernels import materialised, scatter_add, take
from softdp._backend.profile import profile
from softdp._core.arrays import AnyArray, Shape, as_array, namespace, pad_rank, zeroed
from softdp._core.checks import common_batch
from softdp._core.integers import wide_integers
from softdp._core.records import record
from softdp._transitions.base import Entries, Format, require_table
from softdp._transitions.rows import Fault, Rows, normalise_rows

BANDWIDTH_SAMPLES = 16  # states; the estimate only steers a choice of solver
ROWS = lax.GatherDimensionNumbers((1,), (0,), (0,))  # `[R, 1]` indices pick rows of a matrix


@record
class Sparse(Format):
    """Transitions that list K successors for each state and action.

    A successor may repeat within a row, and its probabilities then add up. Pad a short row with any
    valid state and probability 0.

    Args:
        next_states: `[..., S, A, K]` integers from 0 to S − 1.
        probs: `[..., S, A, K]`, the chance of each.

    Example:
        This is a ring of three states with one action, which pays 1 in the first state.

        >>> import softdp
        >>> ring = softdp.Sparse([[[1]], [[2]], [[0]]], [[[1.0]], [[1.0]], [[1.0]]])
        >>> print(softdp.solve(softdp.MDP(ring, [[1], [0], [0]], 0.9)).value.round(1))
        [3.7 3.  3.3]
    """

    next_states: AnyArray
    probs: AnyArray

    def _arrays(self) -> tuple[AnyArray, AnyArray]:
        return (
            as_array("transitions.next_states", self.next_states),
            as_array("transitions.probs", self.probs),
        )

    def batch_shape(self, states: int, actions: int) -> Shape:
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

    def floats(self) -> list[AnyArray]:
        return [self._arrays()[1]]

    def normalised(self, states: int, actions: int, dtype: np.dtype) -> tuple[Format, Rows]:
        successors, probs = self._arrays()
        require_table(
            probs,
            dtype.itemsize + 4,
            f"transitions, a Sparse table of shape {probs.shape},",
            "from_events and Operator describe a model without a table.",
        )
        probs, rows = normalise_rows("transitions.probs", probs, dtype)
        successors = wide_integers(successors)
        bad = (successors < 0) | (successors >= states)
        problem = f"is {{}}; states are numbered 0 to {states - 1}"
        rows.faults.append(Fault("transitions.next_states", bad, successors, problem))
        successors = zeroed(successors, bad).astype(np.int32, copy=False)
        ndim = max(successors.ndim, probs.ndim)
        return Sparse(pad_rank(successors, ndim), pad_rank(probs, ndim)), rows

    def scaled(self, factor: AnyArray | None) -> "Sparse":
        return self if factor is None else Sparse(self.next_states, self.probs * factor[..., None])

    def tabulated(self) -> "Sparse":
        return self

    def _flat(self) -> tuple[AnyArray, AnyArray]:
        width = self.probs.shape[-1]
        return self.next_states.reshape(-1, width), self.probs.reshape(-1, width)

    def expected_next_value(self, value: Array) -> Array:
        rows = weighted_rows(*self._flat(), value)
        if self.probs.shape[1] > 1:
            # Fused with what follows, in three dimensions, this runs up to 7× slower on a CPU.
            rows = materialised(rows)
        return rows.reshape(*self.probs.shape[:2], -1)

    def chain_product(self, weights: Array, value: Array) -> Array:
        _, actions, width = self.probs.shape
        if value.shape[1] == 1 or actions * width > profile().fused_successors:
            return super().chain_product(weights, value)
        # One kernel is twice as fast as two in a narrow block, where starting one is the cost.
        rows = (
            weighted_rows(self.next_states[:, a], self.probs[:, a], value) for a in range(actions)
        )
        return functools.reduce(lax.add, (weights[:, a] * row for a, row in enumerate(rows)))

    def inflow(self, flow: Array) -> Array:
        # JAX's own transpose scatters column by column, which is four times slower on a CPU.
        (successors, probs), lanes = self._flat(), flow.shape[-1]
        flow = materialised(flow.reshape(-1, lanes))
        rows = min(len(flow), max(profile().scratch_entries // (probs.shape[1] * lanes), 1))

        def add(i: Array, sums: Array) -> Array:
            start = jnp.minimum(i * rows, len(flow) - rows)  # the last chunk overlaps
            index, weight, amount = (
                lax.dynamic_slice_in_dim(x, start, rows) for x in (successors, probs, flow)
            )
            amount = jnp.where(start + jnp.arange(rows)[:, None] >= i * rows, amount, 0)
            moved = (weight[..., None] * materialised(amount)[:, None]).reshape(-1, lanes)
            return scatter_add(sums, index.ravel(), moved)

        zeros = jnp.zeros((len(self.probs), lanes), flow.dtype)
        return lax.fori_loop(0, -(-len(flow) // rows), add, zeros)

    def expected_change(self, value: Array) -> Array:
        own = jnp.repeat(value, self.probs.shape[1], 0)
        return materialised(weighted_rows(*self._flat(), value, own)).reshape(
            *self.probs.shape[:2], -1
        )

    def cost(self, lanes: int) -> float:
        costs = profile().costs
        return self.probs.size * max(costs.sparse_entry / lanes, costs.sparse_entry_in_block)

    def bandwidth(self) -> Array:
        stride = len(self.probs) // BANDWIDTH_SAMPLES + 1
        here, after = self.next_states[:-1:stride], self.next_states[1::stride]
        moves = jnp.abs(here - stride * jnp.arange(len(here), dtype=np.int32)[:, None, None])
        # A successor that neighbouring states share, such as a reset, causes little fill-in.
        harmless = (here == after) | (self.probs[:-1:stride] == 0)
        return jnp.where(harmless, 0, moves).astype(self.probs.dtype).mean()

    def sample(self, key: Array, state: Array, action: Array) -> Array:
        return jax.random.choice(key, self.next_states[state, action], p=self.probs[state, action])

    @property
    def chosen_rows(self) -> Callable[[Array], "Sparse"]:
        def rows_of(action: Array) -> Sparse:
            states, actions, _ = self.probs.shape
            pairs = materialised(jnp.arange(states, dtype=np.int32) * actions + action)
            return Sparse(*(take(table, pairs)[:, None] for table in self._flat()))

        return rows_of

    @property
    def entries(self) -> Callable[[], Entries]:
        def flat() -> Entries:
            states, actions, width = self.probs.shape
            pairs = namespace(self.probs).arange(states * actions, dtype=np.int32).repeat(width)
            return pairs, self.next_states.ravel(), self.probs.ravel()

        return flat


@jax.jit
def weighted_rows(
    successors: AnyArray, probs: AnyArray, value: Array, base: Array | None = None
) -> Array:
    """Σₖ probs[r, k] value[successors[r, k]]: `[R, K]` tables and `[S, L]` values to `[R, L]`.

    A `[R, L]` base is subtracted from the values first.
    The sum is written out, so that no `[R, K, L]` array is ever stored.
    """

    def columns(index: AnyArray, weight: AnyArray) -> Array:
        def term(k: int) -> Array:
            reached = lax.gather(
                value, index[:, k : k + 1], ROWS, (1, value.shape[1]), mode="promise_in_bounds"
            )
            return (reached if base is None else reached - base) * weight[:, k : k + 1]

        return functools.reduce(lax.add, map(term, range(index.shape[1])))

    width, most = probs.shape[1], profile().fused_successors
    if width <= most:
        return columns(successors, probs)
    step = most * 2 // 3  # the loop's own sum is one more operand of each pass
    passes, first = (width - 1) // step, (width - 1) % step + 1

    def add(i: Array, rows: Array) -> Array:
        tables = successors, probs
        return rows + columns(
            *(lax.dynamic_slice_in_dim(x, first + i * step, step, 1) for x in tables)
        )

    return lax.fori_loop(0, passes, add, columns(successors[:, :first], probs[:, :first]))
