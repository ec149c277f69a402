"""A model seen through a fixed policy: one action, whose row mixes the original rows."""

from collections.abc import Callable

from softdp._arrays import Array, record, total
from softdp._formats.base import Chain, Kernel, Policy


@record
class Mixture(Kernel):
    """Lets `evaluate` reuse the solvers."""

    base: Kernel
    weights: Array  # [..., S, A], each row summing to 1 or 0

    def expected(self, value: Array) -> Array:
        return self.base.mixed(self.weights[..., None], value)[:, None]

    def drift(self, value: Array) -> Array:
        return total(self.weights[..., None] * self.base.drift(value), 1)[:, None]

    def restrict(self, policy: Policy, transposed: bool) -> Chain:
        weights = self.weights[..., None] * policy.weights()
        return self.base.restrict(Policy.of(weights), transposed)

    def bandwidth(self) -> Array:
        return self.base.bandwidth()

    def cost(self, lanes: int) -> float:
        return self.base.cost(lanes)

    def matrix_limit(self) -> float:
        return self.base.matrix_limit()

    def matrix(self, weights: Array) -> Array:
        return self.base.matrix(weights * self.weights)

    @property
    def entries(self) -> Callable[[], tuple[Array, Array, Array]] | None:
        if (entries := self.base.entries) is None:
            return None

        def flat() -> tuple[Array, Array, Array]:
            pairs, successors, probs = entries()
            return pairs // self.weights.shape[1], successors, probs * self.weights.ravel()[pairs]

        return flat
