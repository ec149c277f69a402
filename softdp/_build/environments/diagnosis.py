"""When states never run out, this says which of their fields are to blame."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from softdp._build.environments.dynamics import Dynamics
from softdp._build.environments.table import fingerprint
from softdp._build.environments.words import is_key
from softdp._core.checks import subscript

SHORT = 16  # the entries of an array up to this size are named one by one
SHOWN = 5  # fields in a message


def changing_fields(dynamics: Dynamics, rows: Any) -> str:
    """A sentence on the fields that still took new values in the later half of these states."""
    growing, varied = [], []
    for name, words in _fields(dynamics, rows) if len(rows) else ():
        arrivals = np.unique(fingerprint(words), return_index=True)[1]
        if len(arrivals) > 1:
            varied.append((len(arrivals), name))
            if arrivals.max() >= len(rows) / 2:
                growing.append(varied[-1])
    worst = sorted(growing or varied, reverse=True)[:SHOWN]
    listed = ", ".join(f"{name} (about {values:,} values)" for values, name in worst)
    return f"These fields {'keep changing' if growing else 'vary most'}: {listed}. " * bool(worst)


def _fields(dynamics: Dynamics, rows: np.ndarray) -> Iterator[tuple[str, np.ndarray]]:
    """The name and the words of each field that tells states apart."""
    layout = dynamics.encoding.state
    for name, like, part, counts in zip(
        layout.names, layout.leaves, layout.columns, dynamics.identifying, strict=True
    ):
        words = rows[:, -layout.width :][:, part]
        if counts and (is_key(like) or like.size > SHORT):
            yield name, words
        elif counts and like.size:
            for index, entry in zip(
                np.ndindex(like.shape), np.split(words, like.size, 1), strict=True
            ):
                yield subscript(name, index), entry
