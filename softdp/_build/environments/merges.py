"""A check that `identify` leaves out only what does not matter."""

import jax
import numpy as np

from softdp._build.environments.dynamics import Encoding
from softdp._build.environments.explorer import Explorer
from softdp._build.environments.table import ABSENT


def check_merges(explorer: Explorer, starts: np.ndarray) -> None:
    """Refuse an `identify` under which a state acts otherwise than the one standing for it.

    Each state is compared with up to two that it stands for, under the same keys. They are found
    among `starts`, which are rows from `reset`, and by one more draw of every pair.
    """
    held, actions, encoding = explorer.rows, explorer.actions, explorer.dynamics.encoding
    others, first = np.stack([held, held]), np.ones(len(held), bool)

    def note(number: np.ndarray, rows: np.ndarray) -> None:
        other = (number != ABSENT) & (number < len(held))
        other[other] = (rows[other] != held[number[other]]).any(1)
        number, rows = number[other], rows[other]
        others[0, number[first[number]]], others[1, number] = rows[first[number]], rows
        first[number] = False

    note(explorer.number(starts), starts)
    for number, outcomes in explorer.draw(np.arange(len(held) * actions)):
        note(number, outcomes.row)
    side, state = np.nonzero((others != held).any(2))
    for start in range(0, total := len(state) * actions, explorer.size):
        job, action = np.divmod(np.arange(start, min(start + explorer.size, total)), actions)
        rows, stream = (held[state[job]], others[side[job], state[job]]), explorer.stream()
        x, y = (explorer.steps(part, action, stream) for part in rows)
        moved = ~x.done & (x.row != y.row)[:, : encoding.identity.width].any(1)
        differ = moved | (x.done != y.done) | (x.reward < y.reward) | (x.reward > y.reward)
        if differ.any():
            i = differ.argmax()
            raise ValueError(
                f"identify merges two states in which action {action[i]} has different outcomes. "
                f"They differ in {_differences(encoding, rows[0][i], rows[1][i])}. Keep what "
                "matters in identify; if that is a time limit, take it out of step and pass it "
                "as horizon."
            )


def _differences(encoding: Encoding, held: np.ndarray, other: np.ndarray) -> str:
    layout = encoding.state
    unequal = (held != other)[-layout.width :]
    values = [jax.tree.leaves(encoding.unpack(row)) for row in (held, other)]
    return ", ".join(
        f"{name} ({x} and {y})" if isinstance(x, np.ndarray) and x.ndim == 0 else name
        for name, part, x, y in zip(layout.names, layout.columns, *values, strict=True)
        if unequal[part].any()
    )
