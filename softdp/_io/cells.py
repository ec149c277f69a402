"""This module reads and writes names, numbers and flags as spreadsheets do.

Readers take columns of text, indexed by the row numbers that a spreadsheet shows.
"""

import re
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pandas as pd

FLAGS = dict.fromkeys(("1", "1.0", "1,0", "true", "t", "yes", "y", "x"), True)
FLAGS |= dict.fromkeys(("0", "0.0", "0,0", "false", "f", "no", "n", ""), False)
INTEGER = re.compile(r"0|[1-9][0-9]{0,10}")
# Soft hyphens, zero-width spaces and joiners, and marks of writing direction, which copied text
# brings along unseen.
INVISIBLE = "\u00ad\u061c\u180e\u200b-\u200f\u202a-\u202e\u2060-\u2069\ufeff"

_MARGINS = re.compile(rf"\A[\s{INVISIBLE}]+|[\s{INVISIBLE}]+\Z")
_MONTH = "(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*"
# What a spreadsheet may take for a formula, a number, a date or a truth value.
_CONVERTED = re.compile(rf"[\W\d]|(true|false)$|{_MONTH}\W*\d", re.IGNORECASE)
_EITHER = r"[+−-]?[1-9]\d{0,2}[.,]\d{3}"  # 1.234 is about one, or about a thousand


def mapped(cells: pd.Series, function: Callable[[str], object]) -> pd.Series:
    """Apply a function to a column, once for each different cell."""
    return cells.map({cell: function(cell) for cell in cells.unique()})


def trim(cell: str) -> str:
    """Without spaces or invisible characters at either end."""
    return cell.strip() if cell.isascii() else _MARGINS.sub("", cell)


def escape(name: str) -> str:
    """Put an apostrophe before a name that a spreadsheet would not keep as it is."""
    return "'" + name if _CONVERTED.match(name) and not INTEGER.fullmatch(name) else name


def unescape(cell: str) -> str:
    return cell[1:] if cell.startswith("'") and escape(cell[1:]) == cell else cell


def write_table(path: Path, frame: pd.DataFrame) -> None:
    """UTF-8 with a byte-order mark, which Excel needs, and with all text escaped."""
    text = frame.select_dtypes(exclude=["number", "bool"])
    frame = frame.assign(**{str(name): cells.map(str).map(escape) for name, cells in text.items()})
    separator = "\t" if path.suffix.lower() == ".tsv" else ","
    frame.to_csv(path, sep=separator, index=False, encoding="utf-8-sig")


def refuse(cells: pd.Series, bad: pd.Series, problem: str) -> None:
    """Name the first cell marked `bad`."""
    if bad.any():
        row = bad.idxmax()
        shown = repr(cells[row]) if cells[row] else "empty"
        raise ValueError(f"row {row}: {cells.name} is {shown}; {problem}")


def flags(cells: pd.Series) -> np.ndarray:
    values = cells.str.lower().map(FLAGS)
    refuse(cells, values.isna(), "write true or false, or 1 or 0")
    return values.to_numpy(bool)


def decimal_mark(columns: list[pd.Series], separator: str) -> str:
    """The point or the comma, whichever the numbers show to be the decimal mark."""
    seen: dict[str, int] = {}
    for cells in columns:
        telling = cells.drop_duplicates()
        telling = telling[~telling.str.fullmatch(_EITHER + r"([.,]\d{3})*")]
        for row, mark in telling.str.extract(r"([.,])\d+[^.,]*$")[0].dropna().items():
            seen.setdefault(mark, row)
    if len(seen) > 1:
        raise ValueError(
            f"row {seen['.']} has a decimal point, and row {seen[',']} a decimal comma"
        )
    if seen:
        return next(iter(seen))
    for cells in columns:
        unclear = cells.str.fullmatch(_EITHER) & (cells.str.contains(",") | (separator == ";"))
        refuse(cells, unclear, "that may mark thousands or decimals: drop the mark, or add a 0")
    return "."


def numbers(cells: pd.Series, mark: str) -> np.ndarray:
    """Numbers, which may be fractions, percentages or −inf, and may have thousands marks."""
    thousands = re.compile(rf"[+-]?[1-9]\d{{0,2}}([^\w{mark}/+-]\d{{3}})+(?!\d)")

    def number(text: str) -> float:
        text = text.replace("−", "-")
        if grouped := thousands.match(text):
            text = re.sub(r"[^\d+-]", "", grouped[0]) + text[grouped.end() :]
        if "_" in text or (mark == "," and "." in text):
            return np.nan
        top, slash, bottom = text.replace(mark, ".").partition("/")
        try:
            if top.endswith("%") and not slash:
                return float(top[:-1]) / 100
            return float(top) / float(bottom if slash else 1)
        except (ValueError, ZeroDivisionError):
            return np.nan

    values = mapped(cells, number).astype(float)
    refuse(cells, ~(values < np.inf), "it must be a finite number")
    return values.to_numpy()
