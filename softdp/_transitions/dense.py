"""Dense transitions are one `[S, A, S]` array, so a block of lanes is one matrix product."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from softdp._backend.batching import nbytes
from softdp._backend.kernels import materialised, product, take, total
from softdp._backend.profile import profile
from softdp._core.arrays import AnyArray, Shape
from softdp._core.memory import can_spare
from softdp._core.records import record, static
from softdp._transitions.base import Chain, Choice, Format, Kernel, require_table
from softdp._transitions.rows import Rows, normalise_rows
from softdp._transitions.sparse import Sparse

USE_SPARSE = "List only the successors, with softdp.Sparse(next_states, probs)."
# XLA plans this many `[S, S]` matrices for an LU, and for a policy's chain and its transpose.
LU_MATRICES, CHAIN_MATRICES = 3, 2


@record
class Dense(Format):
    probs: AnyArray  # [..., S, A, S]

    def batch_shape(self, states: int, actions: int) -> Shape:
        shape = self.probs.shape
        if shape[-3:] != (states, actions, states):
            hint = " For [A, S, S] arrays, use from_arrays(P, R, discount, layout='ass')."
            raise ValueError(
                f"transitions must have shape [..., {states}, {actions}, {states}] to match the "
                f"rewards, got {shape}." + hint * (len(shape) > 2 and shape[-1] == shape[-2])
            )
        return shape[:-3]

    def floats(self) -> list[AnyArray]:
        return [self.probs]

    def normalised(self, states: int, actions: int, dtype: np.dtype) -> tuple[Format, Rows]:
        what = f"transitions, a dense array of shape {self.probs.shape},"
        require_table(self.probs, dtype.itemsize, what, USE_SPARSE)
        probs, rows = normalise_rows("transitions", self.probs, dtype)
        return Dense(probs), rows

    def scaled(self, factor: AnyArray | None) -> AnyArray:
        return self.probs if factor is None else self.probs * factor[..., None]

    def _can_spare(self, matrices: int) -> bool:
        """Whether there is room for so many `[S, S]` matrices beside each model's table."""
        size = nbytes(self)
        return can_spare(matrices * size / self.probs.shape[-2], size)

    def mixed(self, weights: Array) -> "Dense | None":
        if np.broadcast_shapes(weights.shape, self.probs.shape[:-1]) != self.probs.shape[:-1]:
            return None  # each policy would need a table of its own
        if not self._can_spare(1 + LU_MATRICES):
            return None  # the new table could not tell that this one leaves no room for its LU
        return Dense(total(weights[..., None] * self.probs, weights.ndim - 1, keepdims=True))

    def tabulated(self) -> Sparse:
        successors = np.arange(self.probs.shape[-1], dtype=np.int32)
        return Sparse(np.broadcast_to(successors, self.probs.shape), self.probs)

    def expected_next_value(self, value: Array) -> Array:
        states, actions, successors = self.probs.shape
        return product(self.probs.reshape(-1, successors), value).reshape(states, actions, -1)

    def expected_change(self, value: Array) -> Array:
        def from_state(own: tuple[AnyArray, Array]) -> Array:
            return product(own[0], value - own[1])

        if len(value) * value.size <= profile().scratch_entries:
            return jax.vmap(from_state)((self.probs, value))
        return lax.map(from_state, (self.probs, value))

    def cost(self, lanes: int) -> float:
        costs = profile().costs
        return self.probs.size * max(costs.dense_entry / lanes, costs.dense_entry_in_block)

    def sample(self, key: Array, state: Array, action: Array) -> Array:
        return jax.random.choice(key, self.probs.shape[-1], p=self.probs[state, action])

    def matrix_cost(self, states: int) -> float:
        if not self._can_spare(LU_MATRICES):
            return math.inf
        return self.cost(1) * profile().costs.table_to_matrix

    def matrix(self, weights: Array) -> Array:
        return total(weights[..., None] * self.probs, 1)

    def chain(self, choice: Choice, transposed: bool) -> Chain:
        if choice.lanes > 1 or not self._can_spare(CHAIN_MATRICES):
            return super().chain(choice, transposed)
        states, actions, _ = self.probs.shape

        def chosen() -> Array:
            action, weight = materialised(choice.action())
            pairs = jnp.arange(states, dtype=np.int32) * actions + action[:, 0]
            return weight * take(self.probs.reshape(-1, states), pairs)

        matrix = lax.cond(
            choice.deterministic, chosen, lambda: self.matrix(choice.weights()[..., 0])
        )
        matrix = materialised(matrix.T) if transposed else matrix
        return Chain(lambda use: use(lambda value: product(matrix, value)), self.cost(1) / actions)


@record
class Jumps(Kernel):
    """Action j leads to state j. So each lane's `[S, S]` weights are a dense chain of its own."""

    states: int = static()

    def expected_next_value(self, value: Array) -> Array:
        return jnp.broadcast_to(value, (self.states, *value.shape))

    def chain_product(self, weights: Array, value: Array) -> Array:
        if weights.shape[-1] == 1:
            return product(weights[..., 0], value)
        return super().chain_product(weights, value)

    def cost(self, lanes: int) -> float:
        return self.states**2 * profile().costs.dense_entry

    def matrix_cost(self, states: int) -> float:
        return self.cost(1)

    def matrix(self, weights: Array) -> Array:
        return weights
