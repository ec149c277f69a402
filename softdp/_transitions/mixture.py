"""Seen through a fixed policy, a model has one action, whose row mixes the original rows."""

from collections.abc import Callable

from jax import Array

from softdp._backend.kernels import total
from softdp._core.records import record
from softdp._transitions.base import Chain, Choice, Entries, Kernel


@record
class Mixture(Kernel):
    """Lets `evaluate` reuse the solvers."""

    base: Kernel
    weights: Array  # [..., S, A], each row summing to 1 or 0

    def expected_next_value(self, value: Array) -> Array:
        return self.base.chain_product(self.weights[..., None], value)[:, None]

    def expected_change(self, value: Array) -> Array:
        return total(self.weights[..., None] * self.base.expected_change(value), 1)[:, None]

    def chain(self, choice: Choice, transposed: bool) -> Chain:
        weights = self.weights[..., None] * choice.weights()
        return self.base.chain(Choice.of(weights), transposed)

    def bandwidth(self) -> Array | float:
        return self.base.bandwidth()

    def cost(self, lanes: int) -> float:
        return self.base.cost(lanes)

    def matrix_cost(self, states: int) -> float:
        return self.base.matrix_cost(states)

    def matrix(self, weights: Array) -> Array:
        return self.base.matrix(weights * self.weights)

    @property
    def entries(self) -> Callable[[], Entries] | None:
        if (entries := self.base.entries) is None:
            return None

        def flat() -> Entries:
            pairs, successors, probs = entries()
            return pairs // self.weights.shape[1], successors, probs * self.weights.ravel()[pairs]

        return flat
