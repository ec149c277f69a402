"""This format keeps a model as a table with one row for each outcome, p(s', r, done | s, a)."""

import warnings
from pathlib import Path

import jax
import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from softdp._build.assembly import from_outcomes
from softdp._core.checks import row_tolerance
from softdp._core.memory import require_memory
from softdp._io import cells, names
from softdp._io.layout import COLUMNS, NAMES, NUMBERS, read_table
from softdp._model.mdp import MDP, arrays_of

MEMORY_PER_BYTE = 30  # of the file, once every cell is a Python string
PAIR_BYTES = 100  # the sums over each pair's outcomes, and the model made from them
MOST_PROBABILITY = 1 + 1e-6  # a spreadsheet's formula may round to just above 1
LISTED_ROWS = 8  # in a message


def read(path: Path, discount: ArrayLike | None) -> MDP:
    require_memory(path.stat().st_size * MEMORY_PER_BYTE, "reading this table", "Use an .npz file.")
    frame, separator, as_saved = read_table(path)
    done = cells.flags(frame["done"]) if "done" in frame else np.zeros(len(frame), bool)
    frame["next_state"] = names.without_placeholders(frame, done)
    for name in NAMES:
        frame[name] = cells.mapped(frame[name], cells.unescape)
        missing = (frame[name] == "") & (~done | (name != "next_state"))
        cells.refuse(frame[name], missing, "every row needs one")
    mark = cells.decimal_mark([frame[name] for name in NUMBERS], separator)
    prob, reward = (cells.numbers(frame[name], mark) for name in NUMBERS)
    cells.refuse(
        frame["probability"],
        pd.Series((prob < 0) | (prob > MOST_PROBABILITY), frame.index),
        "it must be from 0 to 1",
    )
    # A saved model may have names that only look alike, so those of an intact one are exact.
    if not (as_saved and _incomplete(frame, prob).empty and names.dead_ends(frame, done).empty):
        names.unify(frame)
        _check_sums(frame, prob)
        names.check_split_states(frame)
        names.check_dead_ends(frame, done)
    names.check_spelling("state", frame["state"], frame["next_state"])
    names.check_spelling("action", frame["action"])
    if discount is None:
        raise ValueError("it has no discount; pass one")
    states = names.ordered(frame["state"], frame["next_state"])
    actions = names.ordered(frame["action"])
    what = f"a model of {len(states):,} states and {len(actions):,} actions"
    require_memory(
        len(states) * len(actions) * PAIR_BYTES, what, "Let the states share action names."
    )
    return from_outcomes(
        (len(states), len(actions)),
        states.get_indexer(frame["state"]),
        actions.get_indexer(frame["action"]),
        states.get_indexer(frame["next_state"]),
        prob,
        reward,
        done,
        discount,
        state_names=states,
        action_names=actions,
    )


def _incomplete(frame: pd.DataFrame, prob: np.ndarray) -> pd.DataFrame:
    """The state, action and `mass` of the rows whose action's probabilities do not sum to 1."""
    mass = pd.Series(prob, frame.index).groupby([frame["state"], frame["action"]]).transform("sum")
    return frame[["state", "action"]].assign(mass=mass)[abs(mass - 1) > row_tolerance(1)]


def _check_sums(frame: pd.DataFrame, prob: np.ndarray) -> None:
    bad = _incomplete(frame, prob)
    if bad.empty:
        return
    state, action, mass = bad.iloc[0]
    rows = bad.index[(bad["state"] == state) & (bad["action"] == action)]
    listed = ", ".join(map(str, rows[:LISTED_ROWS])) + ", ..." * (len(rows) > LISTED_ROWS)
    raise ValueError(
        f"row{'s' * (len(rows) > 1)} {listed}: the probabilities of action {action!r} in state "
        f"{state!r} sum to {mass:.10g}, not 1{_likely_cause(bad)}"
    )


def _likely_cause(bad: pd.DataFrame) -> str:
    """The end of a message on the first incomplete action, whose rest may have another name."""
    pairs, columns = bad.drop_duplicates(), ["state", "action"]
    first, others = pairs.iloc[0], pairs.iloc[1:]
    keys = pairs[columns].apply(names.folded)
    alike = (keys == keys.iloc[0]).iloc[1:]
    completes = abs(others["mass"] + first["mass"] - 1) <= row_tolerance(1)
    for suspects in (alike.all(axis=1), alike.any(axis=1) & completes):
        if suspects.any():
            row = suspects.idxmax()
            return "".join(
                f"; the {kind}s {names.twins(first[kind], first.name, others[kind][row], row)}"
                for kind in columns
                if first[kind] != others[kind][row]
            )
    return " (fractions such as 1/3 are allowed)"


def write(path: Path, mdp: MDP) -> None:
    model = arrays_of(mdp)
    if mdp.batch_shape or mdp.horizon is not None or model.log_weights is not None:
        raise ValueError("a table cannot hold a batch, a horizon or action weights; use .npz")
    if model.terminal_value is not None or model.state_discount is not None:
        raise ValueError("a table cannot hold terminal values or a PerState discount; use .npz")
    states, actions = (
        np.array(given or [str(i) for i in range(size)], object)
        for given, size in zip((mdp.state_names, mdp.action_names), mdp.rewards.shape, strict=True)
    )
    for name in (*states, *actions):
        if not name or name != name.rstrip() or "\r" in name or "\0" in name:
            raise ValueError(f"a table cannot hold the name {name!r}; use .npz")
    if model.initial is not None:
        warnings.warn("a table leaves out the start distribution; .npz keeps it", stacklevel=5)
    kernel = model.kernel if model.kernel.entries else model.kernel.tabulated()
    pair, successor, prob = jax.tree.map(np.asarray, kernel).entries()
    exits, rewards = (np.asarray(x, float).ravel() for x in (mdp.exit_prob, mdp.rewards))
    onward = {
        "pair": pair,
        "next_state": states[successor],
        "probability": prob * (1 - exits[pair]),
    }
    ending = {"pair": np.arange(len(exits)), "next_state": "", "probability": exits}
    frame = pd.concat([pd.DataFrame(onward).assign(done=0), pd.DataFrame(ending).assign(done=1)])
    frame = frame[(frame["probability"] > 0) & (rewards[frame["pair"]] > -np.inf)]
    frame = frame.sort_values("pair", kind="stable")
    frame["probability"] /= frame.groupby("pair")["probability"].transform("sum").to_numpy()
    state, action = np.divmod(frame["pair"].to_numpy(), len(actions))
    frame = frame.assign(state=states[state], action=actions[action], reward=rewards[frame["pair"]])
    cells.write_table(path, frame[list(COLUMNS)])
