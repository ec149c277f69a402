"""This is all that a solver may ask of the transitions, whatever their format."""

import abc
import contextlib
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from softdp._backend.batching import nbytes
from softdp._backend.blocks import bytes_per_device
from softdp._backend.kernels import first_true, scatter_add, take, total
from softdp._backend.profile import profile
from softdp._core.arrays import AnyArray, Shape
from softdp._core.loops import anywhere, only_if
from softdp._core.memory import (
    INDEX_LIMIT,
    TooLargeError,
    can_spare,
    free_memory,
    host_limit,
    require_indices,
    require_memory,
    room_beside,
)
from softdp._transitions.rows import Rows

type Linear = Callable[[Array], Array]  # from [S, L] to [S, L]
type Entries = tuple[
    AnyArray, AnyArray, AnyArray
]  # flat lists of s·A + a, successor and probability

TRIALS = 8  # enough for float32 to keep its promise at γ = 0.9995
# XLA plans this many copies of Q, and of V, for a solve that iterates on a policy's chain.
CHAIN_QS, CHAIN_VECTORS = 5, 12


class Choice(NamedTuple):
    """Weights on the actions, for a block of L lanes. Each view is computed only if asked for."""

    lanes: int
    deterministic: Array  # scalar: no state puts weight on more than one action
    action: Callable[[], tuple[Array, Array]]  # if so, that action and its weight, both [S, L]
    weights: Callable[[], Array]  # [S, A, L]

    @staticmethod
    def of(weights: Array) -> "Choice":
        """The choice with these `[S, A, L]` weights."""
        return Choice(
            weights.shape[-1],
            ~anywhere(total((weights != 0).astype(np.int32), 1) > 1),
            lambda: (first_true(weights != 0, 1), total(weights, 1)),
            lambda: weights,
        )


class Chain(NamedTuple):
    """The state-to-state operator Σₐ weight(s, a) P(s'|s, a).

    `using(f)` gives `f(apply)`. Which of two ways to apply the operator is thus decided once,
    outside any loop in `f`.
    """

    using: Callable[[Callable[[Linear], Any]], Any]
    cost: Array | float  # of one application, in the units of `Kernel.cost`


class Kernel(abc.ABC):
    """The transitions of one model, as the solvers see them. Every row sums to 1 or 0."""

    @abc.abstractmethod
    def expected_next_value(self, value: Array) -> Array:
        """Σ P(s'|s, a) value[s'] for L lanes: `[S, L]` to `[S, A, L]`."""

    @abc.abstractmethod
    def cost(self, lanes: int) -> float:
        """Roughly the nanoseconds that `expected_next_value` takes for each of these lanes."""

    @property
    def chosen_rows(self) -> Callable[[Array], "Kernel"] | None:
        """If the format can, a function from one action per state to a one-action format."""
        return None

    @property
    def entries(self) -> Callable[[], Entries] | None:
        """If the format is sparse, a function that lists its entries."""
        return None

    def listed_bytes(self) -> float:
        """The size of what `entries` gives. It is infinite if they cannot be listed or numbered."""
        with contextlib.suppress(TooLargeError):
            listed = jax.eval_shape(_entries, self) if self.entries else None
            if listed and listed[0].size < INDEX_LIMIT:
                return nbytes(listed)
        return math.inf

    def expected_change(self, value: Array) -> Array:
        """Σ P(s'|s, a) (value[s'] − value[s]), with less rounding than a difference of sums has.

        A table takes each difference first. That is not possible here, so in float32 the values
        are tried at several magnitudes, each less the error of its row sums, and the roundings
        average out.
        """
        value = value - common_part(value)

        def change(v: Array) -> Array:
            return self.expected_next_value(v) - v[:, None]

        if value.dtype == np.float64:
            return change(value)

        def add(mean: Array, factor: Array) -> tuple[Array, None]:
            both = change(factor * jnp.concatenate([value, jnp.ones_like(value[:, :1])], 1))
            return mean + (both[..., :-1] - value[:, None] * both[..., -1:]) / (
                TRIALS * factor
            ), None

        factors = np.geomspace(0.5, 1, TRIALS, endpoint=False, dtype=value.dtype)
        return lax.scan(add, jnp.zeros_like(jax.eval_shape(change, value)), jnp.asarray(factors))[0]

    def inflow(self, flow: Array) -> Array:
        """The transpose of `expected_next_value`: `[S, A, L]` to `[S, L]`."""
        return jax.vjp(self.expected_next_value, jnp.zeros_like(flow[:, 0]))[1](flow)[0]

    def chain_product(self, weights: Array, value: Array) -> Array:
        """`expected_next_value`, summed over the actions with `[S, A, L]` weights."""
        return total(weights * self.expected_next_value(value), 1)

    def bandwidth(self) -> Array | float:
        """Roughly how far a transition moves the state's number."""
        return math.inf

    def matrix_cost(self, states: int) -> float:
        """The cost of `matrix`, which is infinite if that would dwarf the model."""
        device = profile()
        if states > device.largest_factorisation or states**2 > device.block_memory * free_memory():
            return math.inf
        if self.entries and not can_spare(self.listed_bytes(), nbytes(self)):
            return math.inf
        return self.cost(1) * (device.costs.table_to_matrix if self.entries else states)

    def matrix(self, weights: Array) -> Array:
        """The `[S, S]` matrix of the chain with these `[S, A]` weights."""
        states, actions = weights.shape
        if self.entries is None:
            units = jnp.eye(states, dtype=weights.dtype)
            if states <= profile().most_eliminated:
                return self.chain_product(weights[..., None], units)
            column = functools.partial(self.chain_product, weights[..., None])
            together = profile().stride(0.0) ** 2  # one at a time, unless steps are dear
            return lax.map(column, units[..., None], batch_size=together if together > 1 else None)[
                ..., 0
            ].T
        pairs, successors, probs = self.entries()
        # `matrix_cost` keeps S² far below the largest int32.
        flat = jnp.zeros(states * states, weights.dtype)
        rows, amounts = lax.div(pairs, np.int32(actions)), take(weights.ravel(), pairs) * probs
        return scatter_add(flat, rows * states + successors, amounts).reshape(states, states)

    def weighted_chain(self, weights: Array, transposed: bool) -> Chain:
        """The chain with these `[S, A, L]` weights, or its transpose."""

        def apply(v: Array) -> Array:
            return (
                self.inflow(weights * v[:, None]) if transposed else self.chain_product(weights, v)
            )

        return Chain(lambda use: use(apply), self.cost(weights.shape[-1]))

    def chain(self, choice: Choice, transposed: bool) -> Chain:
        """The same for many applications. A deterministic choice gathers its rows once."""
        if choice.lanes > 1:
            return self.weighted_chain(choice.weights(), transposed)
        weights, table = jax.eval_shape(choice.weights), bytes_per_device(self)
        states, actions, _ = weights.shape
        vector = states * weights.dtype.itemsize
        model, working = table + actions * vector, (CHAIN_QS * actions + CHAIN_VECTORS) * vector
        advice = 'Use fewer states or actions. solve(method="value_iteration") needs less.'
        require_memory(working, "solving one lane", advice, lambda: room_beside(model))
        chosen_rows = self.chosen_rows
        if chosen_rows is None or not can_spare(table / actions, model + working):
            return self.weighted_chain(choice.weights(), transposed)

        def gather() -> tuple[Kernel, Array]:
            action, weight = choice.action()
            return chosen_rows(action[:, 0]), weight

        rows, weight = only_if(choice.deterministic, gather)
        few = rows.weighted_chain(weight[:, None], transposed)
        every = self.weighted_chain(only_if(~choice.deterministic, choice.weights), transposed)
        return Chain(
            lambda use: lax.cond(
                choice.deterministic, lambda: few.using(use), lambda: every.using(use)
            ),
            jnp.where(choice.deterministic, few.cost, every.cost),
        )


class Format(Kernel):
    """A kernel that users can pass to `MDP`: a pytree whose leaves lead with the batch axes.

    `batch_shape`, `normalised`, `scaled` and `mixed` see those axes. The others see one model.
    """

    @abc.abstractmethod
    def batch_shape(self, states: int, actions: int) -> Shape:
        """Check the shapes against the model's size, and give the batch axes."""

    @abc.abstractmethod
    def floats(self) -> list[AnyArray]:
        """The arrays that have a say in the working precision."""

    @abc.abstractmethod
    def normalised(self, states: int, actions: int, dtype: np.dtype) -> tuple["Format", Rows]:
        """The same transitions with every row summing to 1, or to 0 where it is unusable."""

    @abc.abstractmethod
    def scaled(self, factor: AnyArray | None) -> "Format | AnyArray":
        """The form that users pass in, with the rows multiplied by `factor[..., S, A]`."""

    def mixed(self, weights: Array) -> "Format | None":
        """If it is quicker, the one-action table whose rows mix these by `[..., S, A]` weights."""
        return None

    def tabulated(self) -> "Format":
        """The same transitions as a `Sparse` table, so that they can be stacked with others."""
        raise ValueError(
            f"{type(self).__name__} transitions can only be stacked with others of the same "
            "functions and shapes"
        )

    @abc.abstractmethod
    def sample(self, key: Array, state: Array, action: Array) -> Array:
        """Draw one successor."""


def _entries(kernel: Kernel) -> Entries:
    assert kernel.entries is not None
    return kernel.entries()


def require_table(probs: AnyArray, entry_bytes: int, what: str, advice: str) -> None:
    """Refuse a `[..., S, A, K]` table that is too large to number, to check or to keep."""
    require_indices(math.prod(probs.shape[-3:-1]), "pairs of a state and an action in the table")
    size = probs.size * entry_bytes
    if isinstance(probs, np.ndarray):
        # The host holds the rows as given and rescaled, which is in float64, and the model's copy.
        require_memory(size + probs.size * (probs.itemsize + 8), what, advice, host_limit)
        require_memory(size, what, advice)
    else:
        require_memory(2 * size, what, advice)


def common_part(value: Array) -> Array:
    """The `[L]` constants to take off `[S, L]` values, so that no state's magnitude grows."""
    return lax.stop_gradient(jnp.clip(0, value.min(0), value.max(0)))
