"""A marker says that an axis of an argument is not a batch axis."""

from typing import Any

from softdp._core.records import record


@record
class PerStep:
    """Mark an argument as changing with time, in a model that has a `horizon`.

    It may wrap `transitions` (an array or `Sparse`), `rewards`, `exit_prob`, `action_mask`,
    `discount` and `alpha`. The last two may be `PerStep(PerState(x))`, with shape `[..., T, S]`.

    Args:
        values: The argument, with an axis of length T = `horizon` after its batch axes.

    Example:
        >>> import softdp
        >>> forest = softdp.problems.forest().replace(horizon=2)
        >>> cooling = softdp.solve(forest, alpha=softdp.PerStep([5.0, 0.0]))
        >>> print(cooling.policy[:, 2].round(1))
        [[0.7 0.3]
         [1.  0. ]]
    """

    values: Any


@record
class PerState:
    """Mark a `discount` or an `alpha` as having an entry for each state.

    A step uses the entries of the state in which the action is taken.

    Args:
        values: `[..., S]`.

    Example:
        >>> import softdp
        >>> alpha = softdp.PerState([0.0, 0.0, 10.0])
        >>> print(softdp.solve(softdp.problems.forest(), alpha).policy[:, 0].round(1))
        [1.  1.  0.8]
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
