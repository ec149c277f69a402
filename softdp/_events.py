"""Models written as a function of a state, an action and a random event."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from softdp._arrays import Array, as_array, float_type, take, to_device
from softdp._checks import count, memory_limit, require_memory
from softdp._formats.base import Format
from softdp._formats.operator import Operator
from softdp._formats.ragged import from_csr
from softdp._formats.sparse import Sparse
from softdp._mdp import MDP

Step = Callable[[Any, Array, Array, Array], tuple[Array, Array, Array]]

CHUNK = 2**19  # outcomes evaluated at a time
TABLE_SHARE = 1 / 8  # of the memory; building a table takes several times its size


class TupleSpace:
    """Numbers the tuples of small integers, with `0 <= t[i] < sizes[i]`, in row-major order."""

    def __init__(self, *sizes: int) -> None:
        self.sizes = tuple(count("each size", size) for size in sizes)
        self.size = math.prod(self.sizes)
        if not self.sizes or self.size >= 2**31:
            raise ValueError(f"a TupleSpace needs from 1 to 2³¹ − 1 tuples, got sizes {sizes}")

    def encode(self, *parts: Array) -> Array:
        """The number of a tuple, or −1, which no model accepts, if a part is out of range."""
        number, inside = 0, True
        for part, size in zip(parts, self.sizes, strict=True):
            number, inside = number * size + part, inside & (part >= 0) & (part < size)
        return (number + 1) * inside - 1

    def decode(self, number: Array) -> tuple[Array, ...]:
        """The tuple with this number."""
        return tuple(
            number // math.prod(self.sizes[i + 1 :]) % size for i, size in enumerate(self.sizes)
        )


@dataclasses.dataclass(frozen=True)
class _Events:
    """A step function and its sizes. Equal ones share compiled programs."""

    step: Step
    states: int
    actions: int
    events: int

    def outcomes(self, params: Any, state: Array, actions: Array) -> tuple[Array, Array, Array]:
        """For one state and `[A]` actions: `[A, E]` successors, rewards and probabilities."""

        def one(action: Array, event: Array) -> tuple[Array, ...]:
            outcome = self.step(params, state, action, event)
            if not isinstance(outcome, Sequence) or [np.shape(x) for x in outcome] != [()] * 3:
                raise ValueError("step must return three scalars: (next_state, reward, prob)")
            if not jnp.issubdtype(jnp.result_type(outcome[0]), jnp.integer):
                raise ValueError("step must return an integer next_state")
            return tuple(map(jnp.asarray, outcome))

        events = jnp.arange(self.events, dtype=np.int32)
        return jax.vmap(jax.vmap(one, (None, 0)), (0, None))(actions, events)

    def rows(self, params: Any, state: Array, actions: Array) -> tuple[Array, Array, Array]:
        """Successors in range, probabilities, and `[A]` expected rewards.

        A successor out of range gets probability NaN, which the model refuses unless the action
        is forbidden.
        """
        successors, rewards, probs = self.outcomes(params, state, actions)
        probs = probs.astype(float_type(probs, rewards))
        mass = probs.sum(-1)
        paid = (probs * jnp.where((probs == 0) & ~jnp.isfinite(rewards), 0, rewards)).sum(-1)
        paid = jnp.where((rewards == -jnp.inf).all(-1), -jnp.inf, paid)
        inside = (successors >= 0) & (successors < self.states)
        probs = jnp.where(inside | (probs == 0), probs, jnp.nan)
        return jnp.where(inside, successors, 0).astype(np.int32), probs, paid + 0 * mass

    @property
    def every_action(self) -> Array:
        return jnp.arange(self.actions, dtype=np.int32)

    def map_states(self, function: Callable, *per_state: Any) -> Any:
        """`function(state, *entries)` for every state, a chunk at a time."""
        size = min(self.states, max(1, CHUNK // (self.actions * self.events)))
        chunks = -(-self.states // size)
        states = jnp.minimum(jnp.arange(chunks * size, dtype=np.int32), self.states - 1)
        chunk = jax.vmap(lambda s: function(s, *jax.tree.map(lambda x: x[s], per_state)))
        results = lax.map(jax.checkpoint(chunk), states.reshape(chunks, size))
        return jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:])[: self.states], results)


def from_events(
    step: Step,
    num_states: int,
    num_actions: int,
    num_events: int,
    discount: Any,
    *,
    params: Any = None,
    max_table_bytes: float | None = None,
    **options: Any,
) -> MDP:
    """A model from `step(params, s, a, e) -> (next_state, reward, prob)` on integer scalars.

    Expected rewards are computed once. If the transitions fit in a table they are kept there, with
    repeated successors merged; otherwise each backup recomputes them in chunks.

    Args:
        step: a JAX function. `prob` is the chance of event e, given s and a. A reward of −inf
            forbids the action.
        params: a pytree of arrays for `step`. Derivatives reach it.
        max_table_bytes: by default an eighth of the device's memory.
        options: further arguments of `MDP`.
    """
    sizes = zip(("states", "actions", "events"), (num_states, num_actions, num_events), strict=True)
    model = _Events(step, *(count(f"num_{name}", size) for name, size in sizes))
    pairs = model.states * model.actions
    what = f"a model with {model.states:,} states and {model.actions:,} actions"
    require_memory(pairs * 48 if pairs < 2**31 else math.inf, what, "Coarsen the states.")
    room = memory_limit() * TABLE_SHARE if max_table_bytes is None else max_table_bytes
    params = jax.tree.map(lambda x: to_device(as_array("params", x)), params)

    first = _chunk(model, params, np.int32(0), min(model.states, _chunk_states(model)))
    found: tuple[Format, Array] | None = None
    if not isinstance(first[1], jax.core.Tracer):
        found = _tabulate(model, params, room)
    elif pairs * model.events * 12 <= min(room, 2**28):  # traced rows cannot be merged
        successors, probs, rewards = _chunk(model, params, np.int32(0), model.states)
        found = Sparse(successors, probs), rewards
    transitions, rewards = found or (_operator(model, params), _expected_rewards(model, params))
    try:
        return MDP(transitions, rewards, discount, **options)
    except ValueError as error:
        raise _explained(error, model, params) from None


def _chunk_states(model: _Events) -> int:
    return max(1, CHUNK // (model.actions * model.events))


@functools.partial(jax.jit, static_argnums=(0, 3))
def _chunk(model: _Events, params: Any, start: Array, size: int) -> tuple[Array, Array, Array]:
    states = jnp.minimum(start + jnp.arange(size, dtype=np.int32), model.states - 1)
    return jax.vmap(lambda s: model.rows(params, s, model.every_action))(states)
