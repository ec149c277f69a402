"""This module decides which cells of a table name the same state or action, and which name none."""

import re
import unicodedata
import warnings

import numpy as np
import pandas as pd

from softdp._io import cells

# How people, spreadsheets, R, pandas and databases write a missing value, in lower case.
PLACEHOLDERS = frozenset(
    ["na", "n/a", "n.a.", "#n/a", "<na>", "nan", "null", "none", "nil", "\\n", "?", "."]
) | {dash * length for dash in "-–—−" for length in (1, 2, 3)}

_UNSEEN = re.compile(f"[{cells.INVISIBLE}\ufe00-\ufe0f]")  # with the variation selectors


def without_placeholders(frame: pd.DataFrame, done: np.ndarray) -> pd.Series:
    """The next states, with an empty cell for `NA` and the like where the episode ends.

    Such a word is a name if the table also uses it for a state that an episode can be in.
    """
    successors = frame["next_state"]
    words = [cell for cell in successors[done].unique() if cell.lower() in PLACEHOLDERS]
    if not words:
        return successors
    real = {*frame["state"].unique(), *successors[~done].unique()}
    return successors.mask(successors.isin(set(words) - {*map(cells.unescape, real), *real}), "")


def unify(frame: pd.DataFrame) -> None:
    """Give one spelling, in place, to names that differ only in ways that cannot be seen."""
    for columns in (["state", "next_state"], ["action"]):
        looks = {name: _look(name) for name in pd.concat([frame[c] for c in columns]).unique()}
        chosen = {look: look for look in looks.values() if look in looks}
        for name, look in looks.items():
            if look not in chosen:
                chosen[look] = unicodedata.normalize("NFC", cells.trim(name))
        spelling = {name: chosen[look] for name, look in looks.items()}
        for column in columns:
            frame[column] = frame[column].map(spelling)


def _look(name: str) -> str:
    """What a reader sees: plain single spaces, composed accents, and nothing invisible."""
    return unicodedata.normalize("NFC", " ".join(_UNSEEN.sub("", name).split()))


def folded(names: pd.Series) -> pd.Series:
    """Without differences of case, of Unicode form, or of a final "." or ".0"."""
    return cells.mapped(
        names,
        lambda name: re.sub(r"[.,]0*$", "", unicodedata.normalize("NFKC", _look(name)).casefold()),
    )


def twins(first: str, first_row: int, second: str, second_row: int) -> str:
    """A clause on two names that may be meant as one."""
    how = "only in letter case" if first.casefold() == second.casefold() else "in spelling"
    return f"{first!r} (row {first_row}) and {second!r} (row {second_row}) differ {how}"


def dead_ends(frame: pd.DataFrame, done: np.ndarray) -> pd.Series:
    """The states that an episode can go on to, but that have no rows."""
    return frame["next_state"][~done & ~frame["next_state"].isin(frame["state"])].drop_duplicates()


def check_dead_ends(frame: pd.DataFrame, done: np.ndarray) -> None:
    """A state without rows is terminal, but it could be a misspelling."""
    ends, states = dead_ends(frame, done), frame["state"].drop_duplicates()
    if ends.empty:
        return
    if (alike := folded(ends).isin(keys := folded(states))).any():
        row = alike.idxmax()
        other = (keys == folded(ends)[row]).idxmax()
        cause = twins(ends[row], row, states[other], other)
        cells.refuse(ends, alike, f"that has no rows, and {cause}")
    listed = ", ".join(f"{name!r} (row {row})" for row, name in ends[:5].items())
    warnings.warn(
        f"states without rows are taken as terminal: {listed}{', ...' * (len(ends) > 5)}. "
        "Mark the rows that lead there as done to confirm it.",
        stacklevel=4,
    )


def check_split_states(frame: pd.DataFrame) -> None:
    """Refuse a state that nothing leads to, and whose rows fill the gaps of one spelled alike."""
    states = frame["state"].drop_duplicates()
    keys = folded(states)
    alike = states[keys.duplicated(keep=False)]
    if alike.empty:
        return
    actions = frame[frame["state"].isin(alike)].groupby("state")["action"].agg(set)
    reached = set(frame["next_state"].unique())
    for _, group in alike.groupby(keys):
        for row, name in group[~group.isin(reached)].items():
            for other_row, other in group.drop(row).items():
                if actions[name].isdisjoint(actions[other]):
                    raise ValueError(
                        f"the states {twins(name, row, other, other_row)}, and no row leads to "
                        f"{name!r}. Spell them alike, or rename one if they are two states."
                    )


def check_spelling(kind: str, *columns: pd.Series) -> None:
    """Warn of names that are spelled almost alike."""
    names = pd.concat(columns).drop_duplicates()
    names = names[names != ""]
    keys = folded(names).to_numpy()
    if (again := pd.Series(keys).duplicated().to_numpy()).any():
        (row, first), (later, second) = names[keys == keys[again.argmax()]].iloc[:2].items()
        warnings.warn(
            f"{twins(first, row, second, later)}, and are taken as different {kind}s", stacklevel=4
        )


def ordered(*columns: pd.Series) -> pd.Index:
    """In order of appearance, or by value if all are whole numbers."""
    names = [name for name in pd.concat(columns).unique() if name]
    return pd.Index(sorted(names, key=int) if all(map(cells.INTEGER.fullmatch, names)) else names)
