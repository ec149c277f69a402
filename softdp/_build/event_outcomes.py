"""A second pass over a step function finds the reward of each event, if those differ."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import ArrayLike

from softdp._build.event_rows import Events, Given
from softdp._core.arrays import AnyArray, as_array, float_type, is_traced
from softdp._core.checks import row_tolerance
from softdp._model.arrays import ModelArrays
from softdp._model.outcomes import Kept, differ, fits, on_host, with_ending
from softdp._transitions.operator import Operator
from softdp._transitions.outcomes import Averaged, Outcomes
from softdp._transitions.sharded import Sharded

INDEX_BYTES = 4  # an outcome has an int32 successor besides its probability and its reward


def outcomes_of(
    events: Events,
    given: Given,
    model: ModelArrays,
    means: AnyArray,
    exit_prob: ArrayLike | None,
    room: float,
) -> Kept:
    """What to keep of the events behind a model. A large table must fit in `room` bytes.

    An ending by the caller's `exit_prob` pays the `[S, A]` means.
    """
    chunks = events.chunks()
    if _listed.eval_shape(events, given, chunks[0]) is None:
        return None
    if isinstance(model.kernel, Operator | Sharded):
        return Averaged()
    entries = events.states * events.actions * events.events
    if is_traced(model.kernel, means):  # the transitions have an entry for each event too
        table = _listed(events, given, np.arange(events.states, dtype=np.int32))
    else:
        parts = (on_host(_listed(events, given, states)) for states in chunks)
        if not fits(entries) and entries * (INDEX_BYTES + 2 * model.rewards.itemsize) > room:
            return Averaged() if any(differ(x.probs, x.rewards) for x in parts) else None
        table = jax.tree.map(lambda *x: np.concatenate(x)[: events.states], *parts)
        if not differ(table.probs, table.rewards):
            return None
    if exit_prob is None:
        return table
    exits = as_array("exit_prob", exit_prob)
    exits = exits[..., None, :, :] if model.timed and exits.ndim > 2 else exits
    listed = ((table.next_states == events.states) & (table.probs > 0)).any(-1)
    return with_ending(table, exits * ~listed, on_host(means))


@functools.partial(jax.jit, static_argnums=0)
def _listed(events: Events, given: Given, states: Array) -> Outcomes | None:
    """The `[N, A, E]` outcomes of these states, or None if the reward does not read the event."""
    if not _reward_reads_event(events, given):
        return None
    actions = jnp.arange(events.actions, dtype=np.int32)
    rows = jax.vmap(events.outcomes, (None, 0, None))
    successors, rewards, probs, done = rows(given.params, states, actions)
    dtype = float_type(probs, rewards)
    probs, rewards = probs.astype(dtype), rewards.astype(dtype)
    successors = jnp.where((successors >= 0) & (successors < events.states), successors, 0)
    if given.sure_exit is not None:  # the events of a last step may sum to 1, and lead nowhere
        whole = abs(probs.sum(-1) - 1) <= row_tolerance(events.events)
        done = (given.sure_exit[states] & whole)[..., None]
    successors = successors.astype(np.int32)
    if done is not None:
        successors = jnp.where(done == 1, events.states, successors)
    return Outcomes(successors, probs, rewards)


def _reward_reads_event(events: Events, given: Given) -> bool:
    """`vmap` refuses to leave a result unmapped if it was computed from the mapped argument."""
    first = jnp.zeros((), np.int32)

    def reward(event: Array) -> Array:
        return jnp.asarray(events.step(given.params, first, first, event)[1])

    try:
        jax.vmap(reward, out_axes=None)(first[None])
    except ValueError:
        return True
    return False
