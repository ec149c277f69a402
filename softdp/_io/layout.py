"""This module finds the header, the separator and the rows of the table in a text file."""

import io
import re
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import pandas as pd

from softdp._io import cells

NAMES = ("state", "action", "next_state")
NUMBERS = ("probability", "reward")
REQUIRED = (*NAMES, *NUMBERS)
OUTCOME = (*REQUIRED, "done")
SETTINGS = ("discount", "initial")  # numbers that belong to the model or a state, not to one row
COLUMNS = (*OUTCOME, *SETTINGS)
ALIASES = {
    "nextstate": "next_state",
    "prob": "probability",
    **dict.fromkeys(("terminated", "isdone"), "done"),
    **dict.fromkeys(("gamma", "γ", "discountfactor"), "discount"),
}
# Each of these could also be the title of notes, so it is read only if no earlier one is there.
SYNONYMS = {
    "state": "idstatefrom statefrom fromstate idstate stateid currentstate sourcestate from "
    "source src origin s",
    "action": "idaction actionid act a",
    "next_state": "idstateto stateto tostate idnextstate nextstateid statenext newstate "
    "successorstate targetstate destinationstate to next successor destination dest dst target "
    "stateprime sprime snext nexts sp s2",
    "probability": "transitionprobability transitionprob probabilities probs proba chance pr p",
    "reward": "rewards payoff r",
}
MODEL_NUMBERS = ("idoutcome", "outcomeid", "idmodel", "modelid")  # the first is CRAAM's
NEARLY_WHOLE = 1e-3  # sums of probabilities this close to 1 show that a table has several models
BYTE_ORDER_MARK = "\ufeff"

# A spreadsheet that did not know the separator holds each line in one cell, and saves it so.
_QUOTED_LINE = re.compile(r'\s*"((?:[^"]|"")*)"[,;\s]*')
_COMMENT = re.compile(r"(?!#[A-Z/0]+[!?]|#N/A)(#|//|%)+\s*")  # but no error, such as #REF!
_PRIME = re.compile(r"""^([\s"]*(?:s|state))['′’]""", re.IGNORECASE)  # s' is the next state
_TOTAL = re.compile(r"((grand|sub) ?)?totals?\b|sum\b", re.IGNORECASE)
# Titles, as `_column` spells them, of numbers that would change the model if they were read.
_MEANINGFUL = re.compile(
    r".*(terminal|terminat|absorbing|discount|gamma).*|(is|episode)?(done|end|ends|ended|final)"
    r"|(is)?(start|init|initial)(state|prob|probability|dist|distribution)?"
    r"|exit(prob|probability)?|(action)?(weights?|mask)|allowed|forbidden"
    r"|beta|β|costs?|horizon|finalvalue"
)


class Table(NamedTuple):
    frame: pd.DataFrame  # the known columns as text, by row number and without blank rows
    separator: str
    as_saved: bool  # whether it has, cell for cell, the form that `save` gives a table


def read_table(path: Path) -> Table:
    """The rows of outcomes in a file. Any other row under the header is refused."""
    try:
        text = path.read_text(encoding="utf-8")
    except UnicodeDecodeError as error:
        row = error.object.count(b"\n", 0, error.start) + 1
        raise ValueError(f"row {row} is not UTF-8 text; save the file as CSV UTF-8") from None
    if "\0" in text:  # pandas takes it for the end of a name in some places, but not in others
        row = text.count("\n", 0, text.index("\0")) + 1
        raise ValueError(f"row {row} holds a NUL character; remove it, or save as CSV UTF-8")
    lines = text.removeprefix(BYTE_ORDER_MARK).split("\n")
    start, separator = _header(lines)
    if _QUOTED_LINE.fullmatch(lines[start]):
        lines = [_unquoted(line) for line in lines]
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
    exact = frame.set_axis(frame.index + start + 1)
    frame = exact.apply(lambda column: cells.mapped(column, cells.trim))
    titles, frame = frame.iloc[0], frame.iloc[1:]
    frame = frame[(frame != "").any(axis=1)]
    if frame.empty:
        raise ValueError(f"there are no rows under the header in row {start + 1}")
    names = pd.Series(_columns(titles), titles.index)
    if missing := [name for name in REQUIRED if name not in names.values]:
        raise ValueError(
            f"row {start + 1}: quotation marks join {', '.join(missing)} to other titles; quote "
            "single cells or none"
        )
    if (twice := names.isin(COLUMNS) & names.duplicated()).any():
        raise ValueError(f"row {start + 1}: there are two {names[twice.idxmax()]} columns")
    titled = names[names.isin(COLUMNS)].to_dict()
    known = frame[list(titled)].rename(columns=titled)
    _refuse_other_rows(frame, known)
    _refuse_commented_outcomes(known)
    for place in names.index.difference(titled):
        column = frame[place].rename(titles[place] or f"cell {place + 1}")
        if not titles[place]:
            if (titles[:place] != "").any():  # before the first title is a row index, if anything
                cells.refuse(
                    column, column != "", f"it has no header. Is there a stray {separator!r}"
                )
        elif names[place] in MODEL_NUMBERS and column.nunique() == 1:
            continue
        elif (column != "").any():
            _refuse_several_models(column, known, start + 1)
            _refuse_part_of_model(column, "done" in known, start + 1)
            warnings.warn(f"{path}: the column {titles[place]!r} is ignored", stacklevel=4)
    if _has_saved_form(text, known, separator):  # whose names may end in an invisible character
        exact = exact.loc[known.index, list(titled)].rename(columns=titled)
        return Table(exact.apply(lambda column: cells.mapped(column, str.strip)), separator, True)
    return Table(known, separator, False)


def _column(title: str) -> str:
    name = re.sub(r"[\W_]", "", _PRIME.sub(r"\1prime", title)).lower()
    return ALIASES.get(name, name)


def _columns(titles: Iterable[str]) -> list[str]:
    """The names of the columns of one header."""
    names = list(map(_column, titles))
    for name, synonyms in SYNONYMS.items():
        found = next((word for word in (name, *synonyms.split()) if word in names), name)
        names = [name if word == found else word for word in names]
    return names


def _refuse_several_models(column: pd.Series, known: pd.DataFrame, row: int) -> None:
    """Refuse an unknown column whose title, or whose rows for each value, show whole models."""
    prob = pd.to_numeric(known["probability"].str.replace(",", "."), errors="coerce")
    pair = [known["state"], known["action"]]
    if _column(str(column.name)) in MODEL_NUMBERS or (
        (prob.groupby(pair).sum() > 1 + NEARLY_WHOLE).all()
        and (abs(prob.groupby([*pair, column]).sum() - 1) < NEARLY_WHOLE).all()
    ):
        raise ValueError(
            f"row {row}: the column {column.name!r} numbers several models in one file, "
            f"{column.nunique()} here, but a table holds one. Keep the rows of one value, or load "
            "each from its own file and join them with softdp.stack."
        )


def _refuse_part_of_model(column: pd.Series, has_done: bool, row: int) -> None:
    """Refuse an unknown column, unless the model is evidently complete without it."""
    if not has_done and column.str.lower().isin(cells.FLAGS).all():
        raise ValueError(f"row {row}: name the column {column.name!r} done, or drop it")
    if _MEANINGFUL.fullmatch(_column(str(column.name))):
        raise ValueError(
            f"row {row}: the column {column.name!r} looks like a part of the model, but a table "
            f"holds only {', '.join(COLUMNS)}. Rename it or drop it, or use an .npz file."
        )


def _header(lines: list[str]) -> tuple[int, str]:
    """The line and the separator that give the required columns. Titles may stand above."""
    missing, start, separator = min(
        (
            ([name for name in REQUIRED if name not in names], i, mark)
            for i, line in enumerate(lines[:100])
            for mark in ",;\t|"
            for names in [_columns(line.split(mark))]
        ),
        key=lambda found: len(found[0]),
    )
    if missing:
        raise ValueError(
            f"row {start + 1}: the header lacks {', '.join(missing)}. It needs "
            f"{', '.join(REQUIRED)}, between commas, semicolons or tabs"
        )
    return start, separator


def _unquoted(line: str) -> str:
    quoted = _QUOTED_LINE.fullmatch(line)
    return quoted[1].replace('""', '"') if quoted else line


def _has_saved_form(text: str, frame: pd.DataFrame, separator: str) -> bool:
    """Spreadsheets and people write 1 where `save` writes 1.0, and few write its first line."""
    header = separator.join(name for name in COLUMNS if name in OUTCOME or name in frame)
    return bool(
        text.startswith(f"{BYTE_ORDER_MARK}{header}\n")
        and frame["done"].isin(["0", "1"]).all()
        and ((frame["done"] == "1") == (frame["next_state"] == "")).all()
        and all(frame[name].drop_duplicates().str.contains("[.e]|inf").all() for name in NUMBERS)
    )


def _refuse_other_rows(frame: pd.DataFrame, known: pd.DataFrame) -> None:
    """Name a comment, a total, a note or a second header for what it is.

    A row that is none of these is left to the checks of single cells.
    """
    numeric = known[list(NUMBERS)].apply(lambda column: cells.mapped(column, _has_digit))
    outcome = numeric.all(axis=1) & (known[["state", "action"]] != "").all(axis=1)
    if outcome.all():
        return
    row = outcome.idxmin()
    own, filled = known.loc[row], [cell for cell in frame.loc[row] if cell]
    named = (known.loc[outcome, list(NAMES)] == filled[0]).any(axis=None)
    if _columns(own[list(REQUIRED)]) == list(REQUIRED):
        kind = "a second header"
    elif _COMMENT.match(filled[0]) and not named and not numeric.loc[row].all():
        kind = "a comment"
    elif numeric.loc[row].any() and (
        own["action"] == own["next_state"] == "" or (not named and any(map(_TOTAL.match, filled)))
    ):
        kind = "a totals row"
    elif not named and not numeric.loc[row].any() and "" in (own["state"], own["action"]):
        kind = "a note or a row of units"
    else:
        return
    raise ValueError(
        f"row {row} ({filled[0]!r}) looks like {kind}, not an outcome; delete it, or move it above "
        "the header"
    )


def _refuse_commented_outcomes(known: pd.DataFrame) -> None:
    """Refuse `#good,run,...` beside a state `good`. A name such as `#1` is no comment."""
    first = known.iloc[:, 0].drop_duplicates()
    marks = {row: mark for row, cell in first.items() if (mark := _COMMENT.match(cell))}
    if not marks:
        return
    reached = set(known["next_state"])
    names = {*first, *reached} - {""}
    for row, mark in marks.items():
        cell = mark.string
        spaced = mark[0][-1].isspace() and len(marks) < len(first)
        if cell not in reached and (spaced or cell[mark.end() :] in names or first.name in NUMBERS):
            raise ValueError(
                f"row {row} ({cell!r}) looks like a comment, not an outcome; delete it, or put an "
                "apostrophe before it if it is a name"
            )


def _has_digit(cell: str) -> bool:
    return any(map(str.isdigit, cell))
