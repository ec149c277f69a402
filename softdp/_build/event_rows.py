"""A step function gives these transitions, which are tabulated if they fit or else recomputed."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from softdp._backend.kernels import materialised, take, unfused
from softdp._build.assembly import SciPyMatrix
from softdp._core.arrays import is_traced
from softdp._core.arrays import AnyArray, float_type
from softdp._core.checks import row_tolerance
from softdp._core.derivatives import refuse_derivative
from softdp._core.integers import wide_integers
from softdp._transitions.base import Format
from softdp._transitions.operator import Operator
from softdp._transitions.ragged import from_csr
from softdp._transitions.sparse import Sparse

Step = Callable[[Any, Array, Array, Array], tuple[Array, Array, Array]]

CHUNK = 2**20  # outcomes evaluated at a time
ENTRY_BYTES = 12  # an int32 successor and a float64 probability
MOST_TRACED_BYTES = 2**28  # a traced table is made in one piece, and a derivative keeps copies
EVENT_WORK = 2.0  # roughly the nanoseconds that a backup spends on each event
NO_DERIVATIVE = (
    "this model is too large for a table, so from_events is not differentiable in values that "
    "step closes over. Pass them in params."
)

# What an event says about its action. The highest rank among an action's events decides.
IMPOSSIBLE, IMPOSSIBLE_BAN, POSSIBLE, POSSIBLE_BAN = range(4)


class Given(NamedTuple):
    """The arrays that a model's rows depend on."""

    params: Any  # for the step function
    sure_exit: Array | None  # [S, A]: `exit_prob` is 1; None without an `exit_prob`


@dataclasses.dataclass(frozen=True)
class Events:
    """A step function and its sizes. Equal ones share compiled programs.

    Calling it is the `expect` of an `Operator` whose params are (`Given`, chosen actions or None).
    """

    step: Step
    states: int
    actions: int
    events: int

    def outcomes(
        self, params: Any, state: AnyArray, actions: AnyArray
    ) -> tuple[Array, Array, Array]:
        """For one state and `[A]` actions: `[A, E]` successors, rewards and probabilities."""

        def one(action: AnyArray, event: Array) -> tuple[Array, Array, Array]:
            with jax.default_matmul_precision("highest"):
                outcome = self.step(params, jnp.asarray(state), jnp.asarray(action), event)
            if not isinstance(outcome, Sequence) or [np.shape(x) for x in outcome] != [()] * 3:
                raise ValueError("step must return three scalars: (next_state, reward, prob)")
            if not jnp.issubdtype(jnp.result_type(outcome[0]), jnp.integer):
                raise ValueError("step must return an integer next_state")
            successor, reward, prob = map(jnp.asarray, outcome)
            return wide_integers(successor), reward, prob

        events = jnp.arange(self.events, dtype=np.int32)
        return jax.vmap(jax.vmap(one, (None, 0)), (0, None))(actions, events)

    def rows(
        self, given: Given, state: Array, actions: Array | None = None
    ) -> tuple[Array, Array, Array]:
        """`[A, E]` successors and probabilities, and `[A]` expected rewards.

        A bad outcome gets probability NaN, which the model refuses unless the row is ignored.
        """
        if actions is None:
            actions = jnp.arange(self.actions, dtype=np.int32)
        successors, rewards, probs = self.outcomes(given.params, state, actions)
        dtype = float_type(probs, rewards)
        probs, rewards = probs.astype(dtype), rewards.astype(dtype)
        sure_exit = None if given.sure_exit is None else given.sure_exit[state, actions]
        paid = _expected_reward(probs, rewards, sure_exit)
        if sure_exit is not None:  # the events of a last step may sum to 1, and lead nowhere
            whole = abs(probs.sum(-1) - 1) <= row_tolerance(self.events)
            probs = jnp.where((sure_exit & whole)[:, None] & (probs > 0), 0, probs)
        inside = (successors >= 0) & (successors < self.states)
        probs = jnp.where((inside & (probs > 0)) | (probs == 0), probs, jnp.nan)
        return jnp.where(inside, successors, 0).astype(np.int32), probs, paid

    @property
    def chunk(self) -> int:
        """States at a time."""
        return min(self.states, max(1, CHUNK // (self.actions * self.events)))

    def _chunks(self) -> np.ndarray:
        """`[N, chunk]` states, the last one repeated to fill the last chunk."""
        count = -(-self.states // self.chunk) * self.chunk
        return np.minimum(np.arange(count, dtype=np.int32), self.states - 1).reshape(-1, self.chunk)

    def _map_states(self, function: Callable[[Array], Array]) -> Array:
        results = lax.map(jax.checkpoint(jax.vmap(function)), self._chunks())
        return results.reshape(-1, *results.shape[2:])[: self.states]

    def __call__(self, params: tuple[Given, Array | None], value: Array) -> Array:
        def expect(state: Array) -> Array:
            chosen = None if params[1] is None else params[1][state][None]
            successors, probs, _ = self.rows(params[0], state, chosen)
            return unfused(probs * take(value, successors)).sum(-1)

        return self._map_states(expect)

    def operator(self, given: Given) -> tuple[Format, Array]:
        """Matrix-free transitions, and the `[S, A]` expected rewards."""
        first = np.zeros((), np.int32)
        traced = jax.make_jaxpr(lambda params: self.outcomes(params, first, first[None]))
        refuse_derivative(traced(given.params).consts, NO_DERIVATIVE)
        transitions = Operator(
            self,
            (given, None),
            terms=self.events,
            choose=_choose,
            draw=_Draw(self),
            _work=EVENT_WORK * self.events,
        )
        return transitions, _rewards(self, given)

    def table(self, given: Given, room: float) -> tuple[Format, AnyArray] | None:
        """Tabulated transitions and the expected rewards, if the table fits in `room` bytes."""
        from scipy import sparse

        pairs = self.states * self.actions
        sample = np.linspace(0, self.states - 1, self.chunk).astype(np.int32)
        evaluated = evaluate_rows(self, given, sample)
        if is_traced(evaluated):  # traced rows cannot be merged
            if pairs * self.events * ENTRY_BYTES > min(room, MOST_TRACED_BYTES):
                return None
            successors, probs, rewards, _ = evaluate_rows(
                self, given, np.arange(self.states, dtype="i4")
            )
            return Sparse(successors, probs), rewards
        if self.merged(evaluated)[0].nnz * ENTRY_BYTES * self.states / self.chunk > room:
            return None

        pieces, size = [], 0
        with ThreadPoolExecutor(1) as host:  # merges one chunk while the next is evaluated
            for states in self._chunks():
                pieces.append(host.submit(self.merged, evaluate_rows(self, given, states)))
                if len(pieces) > 2:
                    size += pieces[-3].result()[0].nnz * ENTRY_BYTES
                if size > room:
                    return None
        matrices, rewards = zip(*(piece.result() for piece in pieces), strict=True)
        matrix = sparse.vstack(matrices, format="csr")
        matrix.resize(pairs, self.states)
        return from_csr(matrix, self.actions), np.concatenate(rewards)[: self.states]

    def merged(self, evaluated: tuple[Array, ...]) -> tuple[SciPyMatrix, np.ndarray]:
        """A chunk as a CSR matrix without repeated successors, and its rewards."""
        from scipy import sparse

        successors, probs, rewards, starts = map(np.asarray, evaluated)
        # Neighbouring events often agree, and merging those first leaves little to sort.
        first = np.flatnonzero(starts)
        bounds = np.searchsorted(first, np.arange(rewards.size + 1) * self.events).astype(np.int32)
        entries = np.add.reduceat(probs.ravel(), first), successors.ravel()[first], bounds
        matrix = sparse.csr_array(entries, shape=(rewards.size, self.states))
        matrix.sum_duplicates()
        matrix.eliminate_zeros()
        return matrix, rewards


def _expected_reward(probs: Array, rewards: Array, sure_exit: Array | None) -> Array:
    """The `[A]` rewards of actions with these `[A, E]` events, and −inf for forbidden ones.

    A step pays the same whether or not the episode ends on it. So with an `exit_prob`, the mean is
    taken over the events' own total, which is less than 1.
    """
    possible, banned, finite = probs > 0, rewards == -jnp.inf, jnp.isfinite(rewards)
    # Infinities stay out of the product, where they would make the derivatives NaN.
    paid = unfused(probs * jnp.where(finite | (possible & ~banned), rewards, 0)).sum(-1)
    rank = unfused(POSSIBLE * possible.astype(np.int8) + banned.astype(np.int8)).max(-1)
    forbidden = (rank == POSSIBLE_BAN) | (rank == IMPOSSIBLE_BAN)
    if sure_exit is not None:
        mass = probs.sum(-1)
        paid /= jnp.where(mass > 0, mass, 1)
        # A sure exit leaves no probability to weigh the events by, so they must agree.
        highest = jnp.where(finite, rewards, -jnp.inf).max(-1)
        agreed = (~finite | (rewards == highest[:, None])).all(-1) & finite.any(-1)
        last = sure_exit & (probs == 0).all(-1)
        paid = jnp.where(last, jnp.where(agreed, highest, jnp.nan), paid)
        forbidden &= ~(last & finite.any(-1))
    return jnp.where(forbidden, -jnp.inf, paid)


@functools.partial(jax.jit, static_argnums=0)
def evaluate_rows(model: Events, given: Given, states: Array) -> tuple[Array, ...]:
    """The rows of some states, and which outcomes start a run of equal successors."""
    successors, probs, rewards = jax.vmap(lambda state: model.rows(given, state))(states)
    successors = materialised(successors)
    previous = lax.pad(successors, np.int32(-1), [(0, 0, 0), (0, 0, 0), (1, -1, 0)])
    return successors, probs, rewards, successors != previous


@functools.partial(jax.jit, static_argnums=0)
def _rewards(model: Events, given: Given) -> Array:
    return model._map_states(lambda state: model.rows(given, state)[2])


def _choose(params: tuple[Given, None], action: Array) -> tuple[Given, Array]:
    return params[0], action


@dataclasses.dataclass(frozen=True)
class _Draw:
    model: Events

    def __call__(self, params: tuple, key: Array, state: Array, action: Array) -> Array:
        successors, probs, _ = self.model.rows(params[0], state, action[None])
        return jax.random.choice(key, successors[0], p=probs[0])
