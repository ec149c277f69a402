"""A step function gives these transitions, which are tabulated if they fit or else recomputed."""

__lazy_modules__ = ["scipy"]

import dataclasses
import functools
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike
from scipy import sparse

from softdp._backend.kernels import materialised, take, materialised
from softdp._build.assembly import SciPyMatrix
from softdp._build.templates import LEAST_SHARING, Templates, match, promising
from softdp._core.arrays import AnyArray, float_type, is_traced
from softdp._core.checks import row_tolerance
from softdp._core.derivatives import refuse_derivative
from softdp._core.integers import wide_integers
from softdp._transitions.base import Format
from softdp._transitions.operator import Operator
from softdp._transitions.ragged import from_csr
from softdp._transitions.sparse import Sparse

type Step = Callable[[Any, Array, Array, Array], Sequence[ArrayLike]]

CHUNK = 2**20  # outcomes evaluated at a time
ENTRY_BYTES = 12  # an int32 successor and a float64 probability
MOST_TRACED_BYTES = 2**28  # a traced table is made in one piece, and a derivative keeps copies
EVENT_WORK = 2.0  # roughly the nanoseconds that a backup spends on each event
NO_DERIVATIVE = (
    "this model is too large for a table, so from_events is not differentiable in values that "
    "step closes over. Pass them in params."
)
TWO_ENDINGS = (
    "exit_prob cannot be given when step returns done. Write that ending as one more event, with "
    "done=True."
)

# What an event says about its action. The highest rank among an action's events decides.
IMPOSSIBLE, IMPOSSIBLE_BAN, POSSIBLE, POSSIBLE_BAN = range(4)


class Given(NamedTuple):
    """The arrays that a model's rows depend on."""

    params: Any  # for the step function
    sure_exit: Array | None  # [S, A]: `exit_prob` is 1; None without an `exit_prob`


class Outcomes(NamedTuple):
    """What the step function returns."""

    successors: Array
    rewards: Array
    probs: Array
    done: Array | None = None


class Totals(NamedTuple):
    """What the events of each state and action add up to."""

    rewards: AnyArray
    exit_prob: AnyArray | None  # None unless the step function returns `done`

    @staticmethod
    def of_chunks(chunks: Sequence["Totals"], states: int) -> "Totals":
        """The totals of consecutive chunks, without the states that fill the last one."""
        return jax.tree.map(lambda *parts: np.concatenate(parts)[:states], *chunks)


class Chunk(NamedTuple):
    """The rows of some states, with one entry for each event."""

    successors: Array  # [N, A, E]
    probs: Array  # [N, A, E]
    starts: Array  # [N, A, E]: the entry starts a run of equal successors
    totals: Totals


@dataclasses.dataclass(frozen=True)
class Events:
    """A step function and its sizes. Equal ones share compiled programs.

    Calling it is the `expect` of an `Operator` whose params are (`Given`, chosen actions or None).
    """

    step: Step
    states: int
    actions: int
    events: int

    def outcomes(self, params: Any, state: AnyArray, actions: AnyArray) -> Outcomes:
        """The `[A, E]` outcomes of one state and `[A]` actions."""

        def one(action: AnyArray, event: Array) -> Outcomes:
            with jax.default_matmul_precision("highest"):
                outcome = self.step(params, jnp.asarray(state), jnp.asarray(action), event)
            listed = isinstance(outcome, Sequence) and len(outcome) in (3, 4)
            if not listed or any(x is None or np.shape(x) != () for x in outcome):
                raise ValueError(
                    "step must return three scalars, (next_state, reward, prob), or four, with done"
                )
            if not jnp.issubdtype(jnp.result_type(outcome[0]), jnp.integer):
                raise ValueError("step must return an integer next_state")
            successor, *others = map(jnp.asarray, outcome)
            return Outcomes(wide_integers(successor), *others)

        events = jnp.arange(self.events, dtype=np.int32)
        return jax.vmap(jax.vmap(one, (None, 0)), (0, None))(actions, events)

    def rows(
        self, given: Given, state: Array, actions: Array | None = None
    ) -> tuple[Array, Array, Totals]:
        """`[A, E]` successors and the probabilities of going on to them, and `[A]` totals.

        A bad outcome gets probability NaN, which the model refuses unless the row is ignored.
        """
        if actions is None:
            actions = jnp.arange(self.actions, dtype=np.int32)
        successors, rewards, probs, done = self.outcomes(given.params, state, actions)
        dtype = float_type(probs, rewards)
        probs, rewards = probs.astype(dtype), rewards.astype(dtype)
        sure_exit = None if given.sure_exit is None else given.sure_exit[state, actions]
        paid = _expected_reward(probs, rewards, sure_exit)
        exit_prob = None
        if done is not None:
            if sure_exit is not None:
                raise ValueError(TWO_ENDINGS)
            probs, exit_prob = _without_endings(probs, done)
        if sure_exit is not None:  # the events of a last step may sum to 1, and lead nowhere
            whole = abs(probs.sum(-1) - 1) <= row_tolerance(self.events)
            probs = jnp.where((sure_exit & whole)[:, None] & (probs > 0), 0, probs)
        inside = (successors >= 0) & (successors < self.states)
        probs = jnp.where((inside & (probs > 0)) | (probs == 0), probs, jnp.nan)
        return jnp.where(inside, successors, 0).astype(np.int32), probs, Totals(paid, exit_prob)

    @property
    def chunk(self) -> int:
        """States at a time."""
        return min(self.states, max(1, CHUNK // (self.actions * self.events)))

    def chunks(self) -> np.ndarray:
        """`[N, chunk]` states, the last one repeated to fill the last chunk."""
        count = -(-self.states // self.chunk) * self.chunk
        return np.minimum(np.arange(count, dtype=np.int32), self.states - 1).reshape(-1, self.chunk)

    def _map_states[T](self, function: Callable[[Array], T]) -> T:
        results = lax.map(jax.checkpoint(jax.vmap(function)), self.chunks())
        return jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:])[: self.states], results)

    def __call__(self, params: tuple[Given, Array | None], value: Array) -> Array:
        def expect(state: Array) -> Array:
            chosen = None if params[1] is None else params[1][state][None]
            successors, probs, _ = self.rows(params[0], state, chosen)
            return materialised(probs * take(value, successors)).sum(-1)

        return self._map_states(expect)

    def operator(self, given: Given) -> tuple[Format, Totals]:
        """Matrix-free transitions, and the `[S, A]` totals."""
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
        return transitions, _totals(self, given)

    def table(self, given: Given, room: float) -> tuple[Format, Totals] | None:
        """Tabulated transitions and the `[S, A]` totals, if the table fits in `room` bytes."""
        pairs = self.states * self.actions
        sample = np.linspace(0, self.states - 1, self.chunk).astype(np.int32)
        evaluated = evaluate_rows(self, given, sample)
        if is_traced(evaluated):  # traced rows cannot be merged
            if pairs * self.events * ENTRY_BYTES > min(room, MOST_TRACED_BYTES):
                return None
            every = evaluate_rows(self, given, np.arange(self.states, dtype=np.int32))
            return Sparse(every.successors, every.probs), every.totals
        matrix, totals = self.merged(evaluated)
        if matrix.nnz * ENTRY_BYTES * self.states / self.chunk > room:
            return None
        if self.chunk == self.states:  # the sample is the whole model
            return from_csr(matrix, self.actions), totals
        repeats = promising(evaluated.successors, evaluated.probs, matrix, pairs)
        return (repeats and self._from_templates(given, room)) or self._row_by_row(given, room)

    def _from_templates(self, given: Given, room: float) -> tuple[Format, Totals] | None:
        """The table, unless it is too large or too many of its rows turn out to differ."""
        templates, totals = Templates(), []
        most = min(self.states * self.actions / LEAST_SHARING, room / (self.events * ENTRY_BYTES))
        for states in self.chunks():
            chunk = evaluate_rows(self, given, states)
            templates.add(chunk.successors, chunk.probs, match(chunk.successors, chunk.probs))
            totals.append(jax.tree.map(np.asarray, chunk.totals))
            if len(templates) > most:
                return None
        table = templates.table(self.states, self.actions, room / ENTRY_BYTES)
        return None if table is None else (table, Totals.of_chunks(totals, self.states))

    def _row_by_row(self, given: Given, room: float) -> tuple[Format, Totals] | None:
        """The table, unless it is too large, with every row merged on its own."""
        pieces, size = [], 0
        with ThreadPoolExecutor(1) as host:  # merges one chunk while the next is evaluated
            for states in self.chunks():
                pieces.append(host.submit(self.merged, evaluate_rows(self, given, states)))
                if len(pieces) > 2:
                    size += pieces[-3].result()[0].nnz * ENTRY_BYTES
                if size > room:
                    return None
        matrices, totals = zip(*(piece.result() for piece in pieces), strict=True)
        matrix = sparse.vstack(matrices, format="csr")
        matrix.resize(self.states * self.actions, self.states)
        return from_csr(matrix, self.actions), Totals.of_chunks(totals, self.states)

    def merged(self, evaluated: Chunk) -> tuple[SciPyMatrix, Totals]:
        """A chunk as a CSR matrix without repeated successors, and its totals."""
        successors, probs, starts, totals = jax.tree.map(np.asarray, evaluated)
        rows = totals.rewards.size
        # Neighbouring events often agree, and merging those first leaves little to sort.
        first = np.flatnonzero(starts)
        bounds = np.searchsorted(first, np.arange(rows + 1) * self.events).astype(np.int32)
        entries = np.add.reduceat(probs.ravel(), first), successors.ravel()[first], bounds
        matrix = sparse.csr_array(entries, shape=(rows, self.states))
        matrix.sum_duplicates()
        matrix.eliminate_zeros()
        return matrix, totals


def _without_endings(probs: Array, done: Array) -> tuple[Array, Array]:
    """The `[A, E]` probabilities of going on, and the `[A]` chances that the episode ends."""
    ends = (done == 1) & (probs >= 0) & (probs < jnp.inf)
    ending, onward = jnp.where(ends, probs, 0), jnp.where(ends, 0, probs)
    exit_prob, mass = materialised(ending).sum(-1), materialised(probs).sum(-1)
    # Rounding in the sum is shared between the events that end and those that go on.
    exit_prob /= jnp.where(abs(mass - 1) <= row_tolerance(probs.shape[-1]), mass, 1)
    return jnp.where((done == 0) | (done == 1) | (probs == 0), onward, jnp.nan), exit_prob


def _expected_reward(probs: Array, rewards: Array, sure_exit: Array | None) -> Array:
    """The `[A]` rewards of actions with these `[A, E]` events, and −inf for forbidden ones.

    A step pays the same whether or not the episode ends on it. So with an `exit_prob`, the mean is
    taken over the events' own total, which is less than 1.
    """
    possible, banned, finite = probs > 0, rewards == -jnp.inf, jnp.isfinite(rewards)
    # Infinities stay out of the product, where they would make the derivatives NaN.
    paid = materialised(probs * jnp.where(finite | (possible & ~banned), rewards, 0)).sum(-1)
    rank = materialised(POSSIBLE * possible.astype(np.int8) + banned.astype(np.int8)).max(-1)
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
def evaluate_rows(model: Events, given: Given, states: Array) -> Chunk:
    """The rows of these `[N]` states."""
    successors, probs, totals = jax.vmap(lambda state: model.rows(given, state))(states)
    successors = materialised(successors)
    previous = lax.pad(successors, np.int32(-1), [(0, 0, 0), (0, 0, 0), (1, -1, 0)])
    return Chunk(successors, probs, successors != previous, totals)


@functools.partial(jax.jit, static_argnums=0)
def _totals(model: Events, given: Given) -> Totals:
    return model._map_states(lambda state: model.rows(given, state)[2])


def _choose(params: tuple[Given, None], action: Array) -> tuple[Given, Array]:
    return params[0], action


@dataclasses.dataclass(frozen=True)
class _Draw:
    model: Events

    def __call__(self, params: tuple, key: Array, state: Array, action: Array) -> Array:
        successors, probs, _ = self.model.rows(params[0], state, action[None])
        return jax.random.choice(key, successors[0], p=probs[0])
