"""A marker says that an axis of an argument is not a batch axis."""

from typing import Any

from softdp._core.records import record


@record
class PerStep:
    """An argument that changes with time, in a model with a `horizon`.

    It may wrap `transitions` (also `Sparse`), `rewards`, `exit_prob`, `action_mask`, `discount` and
    `alpha`, and the last two may be `PerState` as well.

    Attributes:
        values: the argument, with an axis of length `horizon` after its batch axes.
    """

    values: Any


@record
class PerState:
    """A `discount` or an `alpha` for each state. The state that acts supplies both.

    Attributes:
        values: `[..., S]`.
    """

    values: Any


def unmarked(x: Any) -> tuple[Any, bool, bool]:
    """An argument without its markers, and whether it was per step and per state."""
    if not isinstance(x, PerStep | PerState):
        return x, False, False
    values, by_step, by_state = unmarked(x.values)
    if by_step if isinstance(x, PerStep) else by_state:
        raise ValueError(f"{type(x).__name__} is applied twice to one argument")
    return values, by_step or isinstance(x, PerStep), by_state or isinstance(x, PerState)
