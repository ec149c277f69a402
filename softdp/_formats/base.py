"""What a solver may ask of a transition format."""

import abc
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from softdp._arrays import Array, first_true, namespace, scatter_add, total, widen, zeroed
from softdp._loops import anywhere

NO_PROBABILITY = "is {}; a probability must be finite and >= 0"


class Fault(NamedTuple):
    """Entries that are an error unless their row is ignored."""

    name: str
    bad: Array  # [..., S, A, K]
    values: Array  # broadcasts to `bad`
    problem: str


class Rows(NamedTuple):
    """What `Format.normalised` found in the rows as they were given."""

    mass: Array  # [..., S, A]: the sum of each row
    terms: Array  # [...]: the most non-zeros in one row
    roundings: Array  # [...]: an expectation is off by this many roundings of max|v| at most
    faults: list[Fault]


class Policy(NamedTuple):
    """Weights on the actions, for a block of L lanes. Each view is computed only if asked for."""

    lanes: int
    single: Array  # scalar: no state puts weight on more than one action
    choice: Callable[[], tuple[Array, Array]]  # when single: that action and its weight, [S, L]
    weights: Callable[[], Array]  # [S, A, L]

    @staticmethod
    def of(weights: Array) -> "Policy":
        """The policy with these `[S, A, L]` weights."""
        single = ~anywhere(total((weights != 0).astype(np.int32), 1) > 1)
        return Policy(
            weights.shape[-1],
            single,
            lambda: (first_true(weights != 0, 1), total(weights, 1)),
            lambda: weights,
        )


Linear = Callable[[Array], Array]  # [S, L] -> [S, L]


class Chain(NamedTuple):
    """The state-to-state operator Σₐ weight(s, a) P(s'|s, a).

    `using(f)` gives `f(apply)`. A choice between two ways to apply the operator is thus made
    once, outside any loop in `f`.
    """

    using: Callable[[Callable[[Linear], Any]], Any]
    cost: Array  # of one application, in the units of `Kernel.cost`


class Kernel(abc.ABC):
    """The transitions of one model, as the solvers see them. Every row sums to 1 or 0."""

    @abc.abstractmethod
    def expected(self, value: Array) -> Array:
        """Σ P(s'|s, a) value[s'] for L lanes: `[S, L]` to `[S, A, L]`."""

    @abc.abstractmethod
    def cost(self, lanes: int) -> float:
        """Roughly the nanoseconds that `expected` takes per lane. It only guides `auto`."""

    @property
    def pick(self) -> Callable[[Array], "Kernel"] | None:
        """If the format can: a function from one action per state to a one-action format."""
        return None

    @property
    def entries(self) -> Callable[[], tuple[Array, Array, Array]] | None:
        """If the format is sparse: a function giving flat (s·A + a, successor, probability)."""
        return None

    def drift(self, value: Array) -> Array:
        """`expected(value) - value[:, None]`, slower but without cancellation where possible."""
        return self.expected(value) - value[:, None]

    def spread(self, flow: Array) -> Array:
        """The transpose of `expected`: `[S, A, L]` to `[S, L]`."""
        return jax.vjp(self.expected, jnp.zeros_like(flow[:, 0]))[1](flow)[0]

    def mixed(self, weights: Array, value: Array) -> Array:
        """`expected`, summed over the actions with `[S, A, L]` weights."""
        return total(weights * self.expected(value), 1)

    def bandwidth(self) -> Array:
        """If the format is sparse: roughly how far a transition moves the state's number."""
        return np.inf

    def matrix_limit(self) -> float:
        """The most states for which a policy's `[S, S]` matrix may be built and factorised."""
        return 1024

    def matrix(self, weights: Array) -> Array:
        """The `[S, S]` matrix of the chain with these `[S, A]` weights."""
        states, actions = weights.shape
        if self.entries is None:
            columns = lax.map(
                lambda unit: self.mixed(weights[..., None], unit[:, None])[:, 0],
                jnp.eye(states, dtype=weights.dtype),
                batch_size=states if states <= 32 else None,
            )
            return columns.T
        pairs, successors, probs = self.entries()
        flat = jnp.zeros(states * states, weights.dtype)
        flat = scatter_add(
            flat, pairs // actions * states + successors, probs * weights.ravel()[pairs]
        )
        return flat.reshape(states, states)

    def restrict(self, policy: Policy, transposed: bool) -> Chain:
        """The chain of a policy, or its transpose. A deterministic one gathers its rows once."""

        def linear(kernel: Kernel, weights: Array) -> Linear:
            if transposed:
                return lambda value: kernel.spread(weights * value[:, None])
            return lambda value: kernel.mixed(weights, value)

        if policy.lanes > 1 or (pick := self.pick) is None:
            weights = policy.weights()
            return Chain(lambda use: use(linear(self, weights)), self.cost(policy.lanes))

        def chosen() -> tuple[Kernel, Array]:
            action, weight = policy.choice()
            return pick(action[:, 0]), weight

        rows, weight = _only_if(policy.single, chosen)
        weights = _only_if(~policy.single, policy.weights)
        return Chain(
            lambda use: lax.cond(
                policy.single,
                lambda: use(linear(rows, weight[:, None])),
                lambda: use(linear(self, weights)),
            ),
            jnp.where(policy.single, rows.cost(1), self.cost(1)),
        )


class Format(Kernel):
    """A kernel that users can pass to `MDP`: a pytree whose leaves lead with the batch axes.

    `batch_shape`, `normalised` and `scaled` see those axes. The other methods see one model.
    """

    @abc.abstractmethod
    def batch_shape(self, states: int, actions: int) -> tuple[int, ...]:
        """Check the shapes against the model's size, and give the batch axes."""

    @abc.abstractmethod
    def floats(self) -> list[Array]:
        """The arrays that have a say in the working precision."""

    @abc.abstractmethod
    def normalised(self, states: int, actions: int, dtype: np.dtype) -> tuple["Format", Rows]:
        """The same transitions with every row summing to 1, or to 0 where it is unusable."""

    @abc.abstractmethod
    def scaled(self, factor: Array | None) -> Any:
        """The form that users pass in, with the rows multiplied by `factor[..., S, A]`."""

    def tabulated(self) -> Any:
        """The same transitions as a `Sparse` table, so that they can be stacked with others."""
        raise ValueError(
            f"{type(self).__name__} transitions can only be stacked with others of the same "
            "functions and shapes"
        )

    @abc.abstractmethod
    def sample(self, key: Array, state: Array, action: Array) -> Array:
        """Draw one successor."""


def _only_if(condition: Array, make: Callable[[], Any]) -> Any:
    """`make()`, or unread memory of the same shapes."""
    make = jax.jit(make)
    shapes = jax.eval_shape(make)
    return lax.cond(
        condition, make, lambda: jax.tree.map(lambda x: jnp.empty(x.shape, x.dtype), shapes)
    )


def normalise_rows(name: str, given: Array, dtype: np.dtype) -> tuple[Array, Rows]:
    """Rescale a table of probabilities along its last axis."""
    xp = namespace(given)
    probs = widen(given, dtype)
    bad = ~((probs >= 0) & (probs < np.inf))
    probs = zeroed(probs, bad)
    mass = np.einsum("...k->...", probs) if xp is np else probs.sum(-1)
    used = probs > 0
    terms = np.einsum("...k->...", used, dtype=np.int32) if xp is np else used.sum(-1)
    terms = terms.max((-2, -1))
    fault = Fault(name, bad, given, NO_PROBABILITY)
    rows = Rows(mass, terms, roundings(terms, probs.dtype == dtype), [fault])
    return probs / xp.where(mass > 0, mass, 1)[..., None], rows


def roundings(terms: Array, rescaled_in_working_precision: bool = True) -> Array:
    """The worst case for a sum of `terms` products, and as much again for rescaling its row."""
    return (terms > 1) * (terms + 1) * (2 if rescaled_in_working_precision else 1)
