"""This module decides which cells of a table name the same state or action, and which name none."""

import re
import unicodedata
import warnings
from collections.abc import Iterator

import numpy as np
import pandas as pd

from softdp._io import cells

# How people, spreadsheets, R, pandas and databases write a missing value, in lower case.
PLACEHOLDERS = frozenset(
    ["na", "n/a", "n.a.", "#n/a", "<na>", "nan", "null", "none", "nil", "\\n", "?", "."]
) | {dash * length for dash in "-–—−" for length in (1, 2, 3)}

_UNSEEN = re.compile(f"[{cells.INVISIBLE}\ufe00-\ufe0f]")  # with the variation selectors
_INNER_LETTER = re.compile(r"(?<=[^\W\d_])[a-z](?=[a-z])")
# Short words are often one letter from another, as "won" is from "worn" and "lost" from "last".
SHORTEST_SLIP, SHORTEST_CHANGE = 4, 6  # characters: for any slip, and for a changed letter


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


def _slips(suspects: pd.Series, known: pd.Series) -> Iterator[tuple[int, int]]:
    """The rows of each suspect and known name that differ by a slip of the keys inside a word.

    A letter is then added, dropped, changed or moved. If two known names are as close, as the
    positions of a game are, closeness means nothing and there are no slips.
    """

    def shortened(name: str) -> set[str]:
        return {name, *(name[: x.start()] + name[x.end() :] for x in _INNER_LETTER.finditer(name))}

    suspects = suspects[suspects.str.len() >= SHORTEST_SLIP]
    if suspects.empty:
        return
    rows: dict[str, int] = {}
    for row, name in known.items():
        if any(rows.setdefault(form, row) != row for form in shortened(name)):
            return
    for row, name in suspects.items():
        for other in sorted({rows[form] for form in shortened(name) if form in rows}):
            changed = len(name) == len(known[other]) and sorted(name) != sorted(known[other])
            if not changed or len(name) >= SHORTEST_CHANGE:
                yield row, other


def dead_ends(frame: pd.DataFrame, done: np.ndarray) -> pd.Series:
    """The states that an episode can go on to, but that have no rows."""
    return frame["next_state"][~done & ~frame["next_state"].isin(frame["state"])].drop_duplicates()


def check_dead_ends(frame: pd.DataFrame, done: np.ndarray) -> None:
    """A state without rows is terminal, but it could be a misspelling."""
    ends, states = dead_ends(frame, done), frame["state"].drop_duplicates()
    slip: tuple[int, int] | None
    if ends.empty:
        return
    if (alike := folded(ends).isin(keys := folded(states))).any():
        row = alike.idxmax()
        slip = row, (keys == folded(ends)[row]).idxmax()
    else:
        slip = next(_slips(ends[~ends.isin(frame["next_state"][done])], states), None)
    if slip is not None:
        row, other = slip
        raise ValueError(
            f"row {row}: next_state is {ends[row]!r}; that has no rows, and "
            f"{twins(ends[row], row, states[other], other)}. Spell them alike, or mark the row as "
            "done if the episode ends there."
        )
    listed = ", ".join(f"{name!r} (row {row})" for row, name in ends[:5].items())
    warnings.warn(
        f"states without rows are taken as terminal: {listed}{', ...' * (len(ends) > 5)}. "
        "Mark the rows that lead there as done to confirm it.",
        stacklevel=4,
    )


def check_split_states(frame: pd.DataFrame, starts: set[str]) -> None:
    """Refuse a state that nothing leads to, and whose rows fill the gaps of one spelled alike."""
    states = frame["state"].drop_duplicates()
    keys, reached = folded(states), states.isin(frame["next_state"])
    alike = states[keys.duplicated(keep=False)]
    pairs = [
        (row, other)
        for _, group in alike.groupby(keys)
        for row in group.index[~reached[group.index]]
        for other in group.index.drop(row)
    ]
    slips = list(_slips(states[~reached], states[reached]))
    if not pairs and not slips:
        return
    actions = frame.groupby("state")["action"].agg(set)
    for row, other in pairs + slips:
        name, twin = states[row], states[other]
        if not actions[name].isdisjoint(actions[twin]):
            continue
        # A start state looks the same, since no row needs to lead to it.
        entrances = set(frame["state"][frame["next_state"] == twin]) - {twin}
        first, stated = row == states.index[0], name in starts
        fills_gap = any(own >= actions[name] | actions[twin] for own in actions)
        clause = f"the states {twins(name, row, twin, other)}, and no row leads to {name!r}"
        if (row, other) in pairs:
            raise ValueError(f"{clause}. Spell them alike, or rename one if they are two states.")
        if not fills_gap and (stated or entrances == {name} or (first and name in entrances)):
            continue
        if not stated and (fills_gap or not first):
            raise ValueError(
                f"{clause}. Spell them alike, or if it is a start state, give it an initial."
            )
        warnings.warn(f"{clause}, which is taken as a start state", stacklevel=4)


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
