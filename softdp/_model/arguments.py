"""The arguments of `MDP` are checked for their shapes here, before their values are validated.

If one of them is `PerStep`, time counts as one more batch axis, the last, from here on.
"""

from typing import Any, NamedTuple

import jax

from softdp._core.arrays import AnyArray, Shape, as_array, namespace, pad_rank
from softdp._core.checks import common_batch, shaped
from softdp._core.markers import unmarked
from softdp._transitions.base import Format
from softdp._transitions.dense import Dense
from softdp._transitions.operator import Operator
from softdp._transitions.sparse import Sparse

PER_PAIR = ("rewards", "action_mask", "exit_prob", "action_weights")
PER_STATE = ("terminal", "initial", "final_value", "terminal_value")
MAY_CHANGE = ("transitions", "rewards", "exit_prob", "action_mask", "discount", "alpha")


class Arguments(NamedTuple):
    """Arguments of the right shapes. `state_discount` stands for a `PerState` discount."""

    transitions: Format | None
    arrays: dict[str, AnyArray]
    batches: dict[str, Shape]  # of each argument, without time
    per_step: set[str]


def without_time(name: str, batch: Shape, horizon: int | None) -> Shape:
    """The batch axes of a `PerStep` argument, whose leading axes are these."""
    if name not in MAY_CHANGE:
        raise ValueError(f"{name} cannot be PerStep; {', '.join(MAY_CHANGE)} can")
    if horizon is None:
        raise ValueError(f"{name} is PerStep, which needs a model with a horizon")
    if batch[-1:] != (horizon,):
        raise ValueError(
            f"{name} is PerStep, so its last leading axis must have the horizon's length, "
            f"{horizon}; its leading axes are {batch}"
        )
    return batch[:-1]


def size_of(transitions: Any, rewards: Any) -> tuple[int, int]:
    """The numbers of states and of actions."""
    rewards, transitions = as_array("rewards", unmarked(rewards)[0]), unmarked(transitions)[0]
    hint = "from_arrays takes rewards per state or per transition."
    if rewards.ndim < 2 or rewards.size == 0:
        raise ValueError(
            f"rewards must have shape [..., S, A] with at least one state and one action, got "
            f"{rewards.shape}. {hint}"
        )
    table = getattr(transitions, "probs", transitions)
    table = (
        ()
        if isinstance(table, Format) or hasattr(table, "tocsr")
        else as_array("transitions", table).shape
    )
    if len(table) > 2 and rewards.shape[-3:] == table[-3:] and rewards.shape[-2:] != table[-3:-1]:
        raise ValueError(
            f"rewards has the shape of the transitions, {rewards.shape}, but must hold expected "
            f"rewards, [..., S, A]. {hint}"
        )
    return rewards.shape[-2], rewards.shape[-1]


def arguments_of(
    given: dict[str, Any], pairs: Shape, horizon: int | None, timed: bool
) -> Arguments:
    """Those of the arguments that are not None. With `timed`, they all get room for time."""
    found, tables = Arguments(None, {}, {}, set()), {}
    for name, marked in given.items():
        x, by_step, by_state = unmarked(marked)
        if x is None:
            continue
        if by_state and name != "discount":
            raise ValueError(f"{name} cannot be PerState; discount and alpha can")
        if name == "transitions":
            tables[name] = _table(x, by_step)
            batch = tables[name].batch_shape(*pairs)
        else:
            core = pairs if name in PER_PAIR else pairs[: name in PER_STATE or by_state]
            if name == "action_weights" or (name == "exit_prob" and by_step):
                x = _spread(name, as_array(name, x), pairs)
            x = found.arrays["state_discount" if by_state else name] = shaped(name, x, core)
            batch = x.shape[: x.ndim - len(core)]
        if by_step:
            found.per_step.add(name)
        found.batches[name] = without_time(name, batch, horizon) if by_step else batch
    if 0 in (batch := common_batch(**found.batches)):
        raise ValueError(f"the batch is empty: its shape is {batch}")

    def aligned(name: str, x: AnyArray) -> AnyArray:
        rank = len(found.batches[name])
        if not (timed or found.per_step) or name in found.per_step or not rank:
            return x
        return x[(slice(None),) * rank + (None,)]

    arrays = {key: aligned(key.removeprefix("state_"), x) for key, x in found.arrays.items()}
    table = tables.get("transitions")
    if table is not None and found.batches["transitions"] and found.per_step:
        if isinstance(table, Sparse):  # its two arrays need not have the same batch axes
            parts = as_array("transitions", table.next_states), as_array("transitions", table.probs)
            table = Sparse(*(pad_rank(x, max(part.ndim for part in parts)) for x in parts))
        table = jax.tree.map(lambda x: aligned("transitions", x), table)
    return found._replace(transitions=table, arrays=arrays)


def _table(transitions: Any, by_step: bool) -> Format:
    if by_step and isinstance(transitions, Operator):
        raise ValueError("transitions that are PerStep must be an array or Sparse, not an Operator")
    if isinstance(transitions, Format):
        return transitions
    if hasattr(transitions, "tocsr"):
        raise ValueError("transitions is a SciPy sparse matrix; pass it to from_arrays")
    return Dense(as_array("transitions", transitions))


def _spread(name: str, x: AnyArray, pairs: Shape) -> AnyArray:
    x = pad_rank(x, max(x.ndim, 2))
    if any(n not in (1, full) for n, full in zip(x.shape[-2:], pairs, strict=True)):
        raise ValueError(f"{name} must broadcast to [..., {pairs[0]}, {pairs[1]}], got {x.shape}")
    return namespace(x).broadcast_to(x, x.shape[:-2] + pairs)
