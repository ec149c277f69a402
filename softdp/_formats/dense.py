"""Transitions as one `[S, A, S]` array. A block of lanes is one matrix product."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from softdp._arrays import Array, record, stored, take, total
from softdp._checks import require_memory
from softdp._formats.base import Chain, Format, Policy, Rows, normalise_rows
from softdp._formats.sparse import Sparse

USE_SPARSE = "List only the successors, with softdp.Sparse(next_states, probs)."


def product(matrix: Array, vectors: Array) -> Array:
    """A matrix product in full precision; a GPU would otherwise round float32 to 10 bits.

    A CPU always uses full precision, and asking for it selects a kernel ten times slower.
    """
    return lax.platform_dependent(
        matrix,
        vectors,
        cpu=functools.partial(jnp.matmul, precision=lax.Precision.DEFAULT),
        default=functools.partial(jnp.matmul, precision=lax.Precision.HIGHEST),
    )


@record
class Dense(Format):
    probs: Array  # [..., S, A, S]

    def batch_shape(self, states: int, actions: int) -> tuple[int, ...]:
        shape = self.probs.shape
        if shape[-3:] != (states, actions, states):
            hint = " For [A, S, S] arrays, use from_arrays(P, R, discount, layout='ass')."
            raise ValueError(
                f"transitions must have shape [..., {states}, {actions}, {states}] to match the "
                f"rewards, got {shape}." + hint * (len(shape) > 2 and shape[-1] == shape[-2])
            )
        return shape[:-3]

    def floats(self) -> list[Array]:
        return [self.probs]

    def normalised(self, states: int, actions: int, dtype: np.dtype) -> tuple[Format, Rows]:
        what = f"transitions, a dense array of shape {self.probs.shape},"
        require_memory(2 * math.prod(self.probs.shape) * dtype.itemsize, what, USE_SPARSE)
        probs, rows = normalise_rows("transitions", self.probs, dtype)
        return Dense(probs), rows

    def scaled(self, factor: Array | None) -> Any:
        return self.probs if factor is None else self.probs * factor[..., None]

    def tabulated(self) -> Any:
        successors = np.arange(self.probs.shape[-1], dtype=np.int32)
        return Sparse(np.broadcast_to(successors, self.probs.shape), self.probs)

    def expected(self, value: Array) -> Array:
        states, actions, successors = self.probs.shape
        return product(self.probs.reshape(-1, successors), value).reshape(states, actions, -1)

    def drift(self, value: Array) -> Array:
        return lax.map(lambda own: product(own[0], value - own[1]), (self.probs, value))

    def cost(self, lanes: int) -> float:
        return self.probs.size * max(0.1 / lanes, 0.015)

    def sample(self, key: Array, state: Array, action: Array) -> Array:
        return jax.random.choice(key, self.probs.shape[-1], p=self.probs[state, action])

    def matrix_limit(self) -> float:
        return math.inf

    def matrix(self, weights: Array) -> Array:
        return total(weights[..., None] * self.probs, 1)

    def restrict(self, policy: Policy, transposed: bool) -> Chain:
        if policy.lanes > 1:
            return super().restrict(policy, transposed)
        states, actions, _ = self.probs.shape

        def chosen() -> Array:
            action, weight = stored(policy.choice())
            pairs = jnp.arange(states, dtype=np.int32) * actions + action[:, 0]
            return weight * take(self.probs.reshape(-1, states), pairs)

        matrix = lax.cond(policy.single, chosen, lambda: self.matrix(policy.weights()[..., 0]))
        matrix = stored(matrix.T) if transposed else matrix
        return Chain(lambda use: use(lambda value: product(matrix, value)), self.cost(1) / actions)
