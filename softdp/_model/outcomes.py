"""These functions make, compare and store tables of `Outcomes`, on the host if they can."""

import dataclasses
import math

import jax
import numpy as np

from softdp._core.arrays import (
    AnyArray,
    as_array,
    is_traced,
    namespace,
    pad_rank,
    to_device,
    where,
    zeroed,
)
from softdp._model.arrays import ModelArrays
from softdp._transitions.dense import Dense
from softdp._transitions.outcomes import Averaged, Outcomes
from softdp._transitions.pooled import Pooled
from softdp._transitions.ragged import PIECE, Ragged
from softdp._transitions.rows import normalise_rows
from softdp._transitions.sparse import Sparse

type Kept = Outcomes | Averaged | None

MOST_OUTCOMES = 2**22  # a table of this many entries takes 48 MiB in float32, and is quick to make
MOST_PADDING = 4  # a larger one may have this many entries for each that the caller already holds


def fits(entries: int, given: float = 0) -> bool:
    """Whether a table of outcomes is small enough to keep, if it is made from `given` entries."""
    return entries <= max(MOST_OUTCOMES, MOST_PADDING * given)


def on_host[T](tree: T) -> T:
    """The same arrays in NumPy, unless they are traced or on an accelerator."""
    return jax.tree.map(lambda x: as_array("outcomes", x), tree)


def differ(probs: AnyArray, rewards: AnyArray) -> bool:
    """Whether the possible outcomes in some `[..., K]` row may have different finite rewards.

    A derivative can move a traced reward on its own, and can make an outcome possible.
    """
    if is_traced(rewards):
        return True
    rewards = np.asarray(rewards)
    counted = np.isfinite(rewards) & (is_traced(probs) or np.asarray(probs) > 0)
    rewards = np.broadcast_to(rewards, counted.shape)
    first = np.take_along_axis(rewards, counted.argmax(-1, keepdims=True), -1)
    return bool((counted & (rewards != first)).any())


def successors_of(table: Outcomes) -> AnyArray:
    """The `[..., S, A, K]` next states, even if the table leaves them out."""
    if table.next_states is not None:
        return table.next_states
    return np.broadcast_to(np.arange(table.probs.shape[-1], dtype=np.int32), table.probs.shape)


def with_ending(table: Outcomes, chance: AnyArray, reward: AnyArray) -> Outcomes:
    """The table with one more outcome, an ending with this `[..., S, A]` chance and reward."""

    def extended(rows: AnyArray, last: AnyArray) -> AnyArray:
        xp, shape = namespace(rows, last), np.broadcast_shapes(rows.shape[:-1], last.shape)
        parts = rows, last[..., None]
        return xp.concatenate([xp.broadcast_to(x, (*shape, x.shape[-1])) for x in parts], -1)

    ending = Outcomes(np.array(table.probs.shape[-3], np.int32), chance, reward)
    if table.next_states is None:
        ending = dataclasses.replace(ending, next_states=None)
    return jax.tree.map(extended, table, ending)


def storable(probs: AnyArray, rewards: AnyArray, dtype: np.dtype) -> AnyArray | None:
    """The rewards in this precision, with 0 for those that are not finite in it.

    The result is None if that is known to lose the finite reward of a possible outcome.
    """
    rewards = rewards if rewards.dtype.itemsize > dtype.itemsize else rewards.astype(dtype)
    bad = ~(abs(rewards) <= np.finfo(dtype).max)
    if not is_traced(probs, rewards, bad) and bad.any():
        lost = np.asarray(bad) & np.isfinite(np.asarray(rewards))
        if (lost & (np.asarray(probs) > 0)).any():
            return None
    return zeroed(rewards, bad).astype(dtype)


def placed(model: ModelArrays, outcomes: Kept) -> ModelArrays:
    """The model with these checked outcomes, which may lack some of its batch axes."""

    def leaf(x: AnyArray) -> jax.Array:
        dtype = np.int32 if x.dtype.kind in "iu" else model.rewards.dtype
        return to_device(pad_rank(x, model.discount.ndim + 3), dtype)

    return dataclasses.replace(model, outcomes=jax.tree.map(leaf, outcomes))


def keeping(model: ModelArrays, table: Kept) -> ModelArrays:
    """The model with the outcomes that it was made from, whose rows are rescaled to sum to 1.

    The model has checked the rows that it uses, and the others may hold anything. In a timed
    model, a table with batch axes has a time axis too.
    """
    if not isinstance(table, Outcomes):
        return placed(model, table)
    table, dtype = on_host(table), model.rewards.dtype
    if (rewards := storable(table.probs, table.rewards, dtype)) is None:
        return placed(model, Averaged())
    probs, rows = normalise_rows("outcomes", table.probs, dtype)
    underflow = to_device(on_host(model.underflow) | rows.underflow)
    table = Outcomes(table.next_states, probs, rewards)
    return placed(dataclasses.replace(model, underflow=underflow), table)


def written_out(model: ModelArrays, room: float) -> Outcomes | Averaged:
    """The outcomes of a model in which they all pay the expected reward.

    They are `Averaged` unless its transitions can be padded to a table that `fits` this room.
    """
    kernel, shape = model.kernel, model.rewards.shape[-2:]
    if isinstance(kernel, Ragged) and not is_traced(kernel) and kernel.pairs.ndim == 1:
        longest = kernel.head.probs.shape[-1] + PIECE * np.bincount(kernel.pairs, minlength=1).max()
        kernel = kernel.tabulated() if fits(math.prod(shape) * int(longest), room) else kernel
    elif isinstance(kernel, Pooled) and fits(kernel.index.size * kernel.pool.probs.shape[-1], room):
        kernel = kernel.tabulated()
    if not isinstance(kernel, Dense | Sparse):
        return Averaged()
    successors = kernel.next_states if isinstance(kernel, Sparse) else None
    successors, probs, rewards, exits = on_host(
        (successors, kernel.probs, model.rewards, model.exit_prob)
    )
    means = where(rewards > -np.inf, rewards, 0)
    each = namespace(means).repeat(means[..., None], probs.shape[-1], -1)
    if exits is None:
        return Outcomes(successors, probs, each)
    return with_ending(Outcomes(successors, probs * (1 - exits[..., None]), each), exits, means)
