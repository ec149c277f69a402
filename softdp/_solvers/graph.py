"""At γ = 1 much depends on which states can end, or go on for ever. These searches find out.

On the device they only ever ask for expectations, so they work with every format, but they take as
many steps as the model is deep. On a CPU, a large sparse model is searched by the host instead.
Sets of states are `[S, L]` flags, and sets of actions `[S, A, L]` flags.
"""

__lazy_modules__ = ["softdp._linear"]

from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from softdp._backend.kernels import first_true, from_host, largest, materialised, scatter_add, take
from softdp._core.loops import loop
from softdp._linear import topology
from softdp._linear.direct import is_on_host
from softdp._linear.gauss_seidel import pattern_of
from softdp._linear.system import Solvers
from softdp._solvers.bellman import BellmanOperator, one_hot

SEARCH_STRIDES = 4  # a search is long, so it overshoots by a smaller share than a solver would


def best_action(scores: Array) -> Array:
    """The first action with the highest score in each state."""
    return one_hot(first_true(scores == largest(scores, 1)[:, None], 1), scores.shape[1])


def by_component(labels: Array, values: Array) -> Array:
    """For each state, the largest of the `[S, L]` values that share its label."""
    labels, values = jnp.broadcast_arrays(labels, values)
    lanes = np.arange(labels.shape[1], dtype=np.int32)
    return take(jnp.full_like(values, values.min()).at[labels, lanes].max(values), (labels, lanes))


class Graph:
    """The possible moves of a block's model."""

    def __init__(self, operator: BellmanOperator, solvers: Solvers) -> None:
        self.operator = operator
        self.stride = 1 if operator.stride == 1 else SEARCH_STRIDES * operator.stride
        self.on_host = is_on_host(operator.kernel, len(operator.rewards), solvers)
        self.pattern = pattern_of(operator.kernel) if self.on_host else ()

    def _either[T](self, host: Callable[[], T], device: Callable[[], T]) -> T:
        return lax.platform_dependent(cpu=host, default=device) if self.on_host else device()

    def _until_still[T](self, change: Callable[[T], tuple[T, Array]], start: T) -> T:
        """Repeat a change, which also says in which lanes it has changed anything."""
        first = start, self.operator.zeros() == 0
        return loop(lambda state: state[1], lambda state: change(state[0]), first, self.stride)[0]

    def chance_of(self, states: Array) -> Array:
        """`[S, A, L]`: that an action leads to one of these states."""
        inside = states.astype(self.operator.alpha.dtype)
        return self.operator.continuation * self.operator.kernel.expected_next_value(inside)

    def avoiding(self, usable: Array, states: Array) -> Array:
        """The usable actions that never lead to these states, nor to one left without any."""

        def shrink(old: Array) -> tuple[Array, Array]:
            new = old & (self.chance_of(states | ~old.any(1)) == 0)
            return new, (new != old).any((0, 1))

        return self._until_still(shrink, usable & ~states[:, None])

    def attractor(self, usable: Array, targets: Array) -> tuple[Array, Array]:
        """The states from which usable actions reach an exit or a target, and actions that do."""
        operator = self.operator

        def device() -> tuple[Array, Array]:
            def grow(state: tuple[Array, Array]) -> tuple[tuple[Array, Array], Array]:
                reached, policy = state
                chance = materialised(jnp.where(usable, operator.leak + self.chance_of(reached), 0))
                new = ~reached & (largest(chance, 1) > 0)
                return (
                    reached | new,
                    jnp.where(new[:, None], best_action(chance), policy),
                ), new.any(0)

            return self._until_still(grow, (targets, jnp.zeros_like(usable)))

        def host() -> tuple[Array, Array]:
            assert operator.kernel.entries is not None
            first = targets | (usable & (operator.leak > 0)).any(1)
            rank = from_host(topology.ranks, first.astype(np.int32), *self.pattern, usable, first)
            pairs, successors, probs = operator.kernel.entries()
            closer = take(rank, successors) < take(rank, pairs // usable.shape[1])
            flat = operator.zeros(2).reshape(-1, usable.shape[2])
            progress = scatter_add(flat, pairs, closer * probs[:, None]).reshape(usable.shape)
            chance = jnp.where(usable, operator.leak + operator.continuation * progress, 0)
            reached = rank < len(rank)
            return reached, best_action(materialised(chance)) & (reached & ~targets)[:, None]

        return self._either(host, device)

    def end_components(self, usable: Array) -> tuple[Array, Array]:
        """The usable actions that can be repeated for ever, and a label for each state.

        States that those actions lead between share a label, the number of one of them. No usable
        action may be an exit.
        """
        operator = self.operator
        own = jnp.broadcast_to(jnp.arange(len(usable), dtype=np.int32)[:, None], usable[:, 0].shape)

        def split(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            """Split each open set by who reaches its last state, and whom that state reaches."""
            usable, labels, closed = state
            usable = self.avoiding(usable, jnp.zeros_like(closed))
            closed |= ~usable.any(1)
            pivots = ~closed & (own == by_component(labels, jnp.where(closed, -1, own)))

            def spread(old: Array) -> tuple[Array, Array]:
                flow = (usable & old[:, None]).astype(operator.alpha.dtype)
                new = old | (operator.kernel.inflow(flow) > 0)
                return new, (new != old).any(0)

            before, after = self.attractor(usable, pivots)[0], self._until_still(spread, pivots)
            usable &= ~(before[:, None] & (self.chance_of(~before) > 0))
            usable &= ~(~after[:, None] & (self.chance_of(after) > 0))
            whole = ~by_component(labels, (usable != state[0]).any(1) & before & after)
            # A set's label is its last state, so four sets from one get labels that are unused.
            kind = 2 * before + after
            last = [
                by_component(labels, jnp.where(~closed & (kind == k), own, -1)) for k in range(4)
            ]
            labels = jnp.where(
                closed, jnp.where(usable.any(1), labels, own), jnp.choose(kind, last, mode="clip")
            )
            return usable, labels, closed | (before & after & whole)

        def device() -> tuple[Array, Array]:
            start = usable, jnp.zeros_like(own), jnp.zeros(own.shape, bool)
            internal, labels, _ = loop(lambda state: ~state[2], split, start)
            return internal, jnp.where(internal.any(1), labels, own)

        def host() -> tuple[Array, Array]:
            return from_host(topology.end_components, (usable, own), *self.pattern, usable)

        return self._either(host, device)
