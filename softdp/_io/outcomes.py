"""These functions choose the outcomes that a file holds, and check those that it gives back."""

import jax
import numpy as np

from softdp._backend.batching import batch_of
from softdp._core.arrays import as_array
from softdp._core.checks import Checks, common_batch
from softdp._model.arrays import ModelArrays
from softdp._model.outcomes import Kept, differ, keeping, successors_of, written_out
from softdp._transitions.operator import GOLDEN
from softdp._transitions.outcomes import Outcomes

MISMATCH = 1e-4  # relative; this is far above the rounding of float32, and still shows an edit


def to_save(model: ModelArrays) -> Kept:
    """The outcomes on the host, or None if no possible ones of an allowed action differ."""
    if not isinstance(model.outcomes, Outcomes):
        return model.outcomes
    table = jax.tree.map(np.asarray, model.outcomes)
    if not differ(table.probs * _live(model)[..., None], table.rewards):
        return None
    if model.terminal is None or not np.any(model.terminal):
        return table
    # A file has no other numbers for a terminal state than that its actions end and pay nothing.
    ended = np.asarray(model.terminal)[..., None, None]
    return Outcomes(
        np.where(ended, np.int32(model.rewards.shape[-2]), successors_of(table)),
        np.where(ended, np.arange(table.probs.shape[-1]) == 0, table.probs),
        np.where(ended, 0, table.rewards),
    )


def restored(model: ModelArrays, table: Outcomes, per_step: bool) -> ModelArrays:
    """The model with the outcomes from its file, which must agree with its other arrays."""
    checks, (states, actions) = Checks(), model.rewards.shape[-2:]
    table = jax.tree.map(lambda x: as_array("outcomes", x), table)
    model = model.with_time() if per_step else model
    shapes = [x.shape for x in jax.tree.leaves(table)]
    core = (states, actions, *shapes[0][-1:])
    rank = len(shapes[0]) - 3 - per_step  # a discount that is passed to `load` may add batch axes
    if (
        not 0 <= rank <= model.rank
        or any(len(shape) != len(shapes[0]) or shape[-3:] != core or 0 in shape for shape in shapes)
        or (per_step and any(shape[-4] not in (1, model.horizon) for shape in shapes))
        or (table.next_states is None and core[-1] not in (states, states + 1))
    ):
        raise ValueError(f"the outcome arrays, of shapes {shapes}, do not match the model in shape")
    batches = {f"outcomes[{i}]": shape[:rank] for i, shape in enumerate(shapes)}
    common_batch(model=batch_of(model, model.rank), **batches)
    if table.next_states is not None:
        if table.next_states.dtype.kind not in "iu":
            raise ValueError(f"outcome_next_states must be integers, got {table.next_states.dtype}")
        checks.within("outcome_next_states", table.next_states, 0, states, f"in [0, {states}]", 0)
    checks.within("outcome_probs", table.probs, 0, 1 + MISMATCH, "a probability", 0)
    checks.finite("outcome_rewards", table.rewards, np.dtype(float), 0)
    if model.timed and not per_step:
        table = jax.tree.map(lambda x: np.expand_dims(x, rank), table)
    _refuse_mismatch(model, table)
    return keeping(model, table)


def _live(model: ModelArrays) -> np.ndarray:
    """The `[..., S, A]` allowed actions of the states that are not terminal."""
    allowed = np.asarray(model.rewards) > -np.inf
    return allowed if model.terminal is None else allowed & ~np.asarray(model.terminal)[..., None]


def _refuse_mismatch(model: ModelArrays, table: Outcomes) -> None:
    """Compare the sums of the rows, the mean rewards, and the means of a vector of test values."""
    values = np.append(np.arange(model.rewards.shape[-2]) * GOLDEN % 1, 2)  # an ending is the last

    def mean_value(table: Outcomes) -> np.ndarray:
        return (np.asarray(table.probs) * values[np.asarray(successors_of(table))]).sum(-1)

    probs, rewards = np.asarray(table.probs, float), np.asarray(table.rewards, float)
    scale = abs(rewards).max(-1) + np.finfo(model.rewards.dtype).tiny / MISMATCH
    gaps = {
        "a sum of 1": probs.sum(-1) - 1,
        "rewards": ((probs * rewards).sum(-1) - np.where(_live(model), model.rewards, 0)) / scale,
    }
    if isinstance(plain := written_out(model, probs.size), Outcomes):
        gaps["the transitions and exit_prob"] = mean_value(table) - mean_value(plain)
    for name, gap in gaps.items():
        problem = f"do not agree with {name}; remove the outcome arrays if the model was edited"
        bad = _live(model) & (abs(gap) > MISMATCH)
        Checks().refuse("outcomes", bad, bad, problem)
