"""A model as a table with one row for each outcome: p(s', r, done | s, a)."""

import io
import re
import warnings
from pathlib import Path
from typing import Any

import jax
import numpy as np
import pandas as pd

from softdp._checks import require_memory, row_tolerance
from softdp._convert import from_outcomes
from softdp._files import cells
from softdp._mdp import MDP, parts_of

REQUIRED = ("state", "action", "next_state", "probability", "reward")
COLUMNS = (*REQUIRED, "done")
ALIASES = {"nextstate": "next_state", "prob": "probability", "terminated": "done"}


def read(path: Path, discount: Any) -> MDP:
    require_memory(path.stat().st_size * 30, "reading this table", "Use an .npz file.")
    frame, separator = _frame(path)
    done = cells.flags(frame["done"]) if "done" in frame else np.zeros(len(frame), bool)
    for name in ("state", "action", "next_state"):
        frame[name] = frame[name].map(cells.unescape)
        missing = (frame[name] == "") & (~done | (name != "next_state"))
        cells.refuse(frame[name], missing, "every row needs one")
    mark = cells.decimal_mark([frame["probability"], frame["reward"]], separator)
    prob, reward = (cells.numbers(frame[name], mark) for name in ("probability", "reward"))
    _check_probabilities(frame, pd.Series(prob, frame.index))
    _check_dead_ends(frame, done)
    _check_spelling(frame["state"])
    _check_spelling(frame["action"])
    if discount is None:
        raise ValueError("it has no discount; pass one")
    states, actions = _names(frame["state"], frame["next_state"]), _names(frame["action"])
    what = f"a model of {len(states):,} states and {len(actions):,} actions"
    require_memory(len(states) * len(actions) * 100, what, "Let the states share action names.")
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


def _frame(path: Path) -> tuple[pd.DataFrame, str]:
    """The known columns as text, by row number and without blank rows; and the separator."""
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        row = error.object.count(b"\n", 0, error.start) + 1
        raise ValueError(f"row {row} is not UTF-8 text; save the file as CSV UTF-8") from None
    lines = text.split("\n")
    start, separator = _header(lines)
    try:
        frame = pd.read_csv(
            io.StringIO("\n" * start + "\n".join(lines[start:])),
            sep=separator,
            skiprows=start,
            names=range(max(line.count(separator) for line in lines) + 1),
            dtype=str,
            na_filter=False,
            skip_blank_lines=False,
            skipinitialspace=True,
        )
    except pd.errors.ParserError as error:
        cause = re.sub(r"(?<=at row )\d+", lambda row: str(int(row[0]) + 1), str(error).strip())
        raise ValueError(f"a quotation mark is not closed ({cause})") from None
    frame = frame.apply(lambda column: column.str.strip()).set_axis(frame.index + start + 1)
    titles, frame = frame.iloc[0], frame.iloc[1:]
    frame = frame[(frame != "").any(axis=1)]
    if frame.empty:
        raise ValueError(f"there are no rows under the header in row {start + 1}")
    names = titles.map(_column)
    for place, name in names.items():
        column = frame[place].rename(titles[place] or f"cell {place + 1}")
        if name in COLUMNS:
            if (names == name).sum() > 1:
                raise ValueError(f"row {start + 1}: there are two {name} columns")
        elif not titles[place]:
            if (titles[:place] != "").any():  # before the first title is a row index, if anything
                cells.refuse(
                    column, column != "", f"it has no header. Is there a stray {separator!r}"
                )
        elif (column != "").any():
            if "done" not in names.values and column.str.lower().isin(cells.FLAGS).all():
                raise ValueError(
                    f"row {start + 1}: name the column {titles[place]!r} done, or drop it"
                )
            warnings.warn(f"{path}: the column {titles[place]!r} is ignored", stacklevel=4)
    return frame.set_axis(names, axis=1).loc[:, names.isin(COLUMNS).to_numpy()].copy(), separator


def _column(title: str) -> str:
    name = re.sub(r"[\W_]", "", title).lower()
    return ALIASES.get(name, name)


def _header(lines: list[str]) -> tuple[int, str]:
    """The line and the separator that give the required columns. Titles may stand above."""
    missing, start, separator = min(
        (
            ([name for name in REQUIRED if name not in map(_column, line.split(mark))], i, mark)
            for i, line in enumerate(lines[:100])
            for mark in ",;\t|"
        ),
        key=lambda found: len(found[0]),
    )
    if missing:
        raise ValueError(
            f"row {start + 1}: the header lacks {', '.join(missing)}. It needs "
            f"{', '.join(REQUIRED)}, between commas, semicolons or tabs"
        )
    return start, separator


def _check_probabilities(frame: pd.DataFrame, prob: pd.Series) -> None:
    cells.refuse(frame["probability"], (prob < 0) | (prob > 1 + 1e-6), "it must be from 0 to 1")
    pairs = prob.groupby([frame["state"], frame["action"]])
    mass = pairs.transform("sum")
    if (bad := abs(mass - 1) > row_tolerance(1)).any():
        state, action = frame.loc[bad.idxmax(), ["state", "action"]]
        rows = pairs.get_group((state, action)).index
        listed = ", ".join(map(str, rows[:8])) + ", ..." * (len(rows) > 8)
        raise ValueError(
            f"row{'s' * (len(rows) > 1)} {listed}: the probabilities of action {action!r} in state "
            f"{state!r} sum to {mass[rows[0]]:.10g}, not 1 (fractions such as 1/3 are allowed)"
        )


def _check_dead_ends(frame: pd.DataFrame, done: np.ndarray) -> None:
    """A state without rows is terminal, but it could be a misspelling."""
    ends = frame["next_state"][~done & ~frame["next_state"].isin(frame["state"])].drop_duplicates()
    alike = _folded(ends).isin(_folded(frame["state"].drop_duplicates()))
    cells.refuse(ends, alike, "that has no rows, but is spelled almost like a state that has")
    if len(ends):
        listed = ", ".join(f"{name!r} (row {row})" for row, name in ends[:5].items())
        warnings.warn(
            f"states without rows are taken as terminal: {listed}{', ...' * (len(ends) > 5)}. "
            "Mark the rows that lead there as done to confirm it.",
            stacklevel=4,
        )


def _check_spelling(column: pd.Series) -> None:
    names = column.drop_duplicates()
    folded = _folded(names)
    if (again := folded.duplicated()).any():
        first, second = names.index[folded == folded[again.idxmax()]][:2]
        warnings.warn(
            f"{names[first]!r} (row {first}) and {names[second]!r} (row {second}) are taken as "
            f"different {column.name}s",
            stacklevel=4,
        )


def _folded(names: pd.Series) -> pd.Series:
    """Without differences of case, of Unicode form, or of a final ".0"."""
    return names.str.normalize("NFKC").str.casefold().str.replace(r"[.,]0+$", "", regex=True)


def _names(*columns: pd.Series) -> pd.Index:
    """In order of appearance, or by value if all are whole numbers."""
    names = [name for name in pd.concat(columns).unique() if name]
    return pd.Index(sorted(names, key=int) if all(map(cells.INTEGER.fullmatch, names)) else names)


def write(path: Path, mdp: MDP) -> None:
    parts = parts_of(mdp)
    if mdp.batch_shape or mdp.horizon is not None or parts.log_weights is not None:
        raise ValueError("a table cannot hold a batch, a horizon or action weights; use .npz")
    states, actions = (
        np.array(names or [str(i) for i in range(size)], object)
        for names, size in zip((mdp.state_names, mdp.action_names), mdp.rewards.shape, strict=True)
    )
    for name in (*states, *actions):
        if not name or name != name.rstrip() or "\r" in name:
            raise ValueError(f"a table cannot hold the name {name!r}; use .npz")
    if parts.initial is not None:
        warnings.warn("a table leaves out the start distribution; .npz keeps it", stacklevel=5)
    kernel = parts.kernel if parts.kernel.entries else parts.kernel.tabulated()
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
