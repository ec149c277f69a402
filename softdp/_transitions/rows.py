"""A format reports what it found in the rows as they were given, and the model judges that."""

from typing import NamedTuple

import numpy as np

from softdp._core.arrays import AnyArray, namespace, where, widen, zeroed

NO_PROBABILITY = "is {}; a probability must be finite and >= 0"


class Fault(NamedTuple):
    """Entries that are an error unless their row is ignored."""

    name: str
    bad: AnyArray  # [..., S, A, K]
    values: AnyArray  # broadcasts to `bad`
    problem: str


class Rows(NamedTuple):
    """What `Format.normalised` found."""

    mass: AnyArray  # [..., S, A]: the sum of each row
    terms: AnyArray  # [...]: the most non-zeros in one row
    roundings: AnyArray  # [...]: an expectation is off by this many roundings of max|v| at most
    faults: list[Fault]


def normalise_rows(name: str, given: AnyArray, dtype: np.dtype) -> tuple[AnyArray, Rows]:
    """Rescale a table of probabilities along its last axis."""
    probs = widen(given, dtype)
    bad = ~((probs >= 0) & (probs < np.inf))
    probs = zeroed(probs, bad)
    mass, terms = row_sums(probs, probs.dtype), row_sums(probs > 0, np.dtype(np.int32))
    terms, fault = terms.max((-2, -1)), Fault(name, bad, given, NO_PROBABILITY)
    rows = Rows(mass, terms, roundings(terms, probs.dtype == dtype), [fault])
    return probs / where(mass > 0, mass, 1)[..., None], rows


def row_sums(table: AnyArray, dtype: np.dtype) -> AnyArray:
    """The sums along the last axis, without NumPy's slow `sum` over short rows."""
    if namespace(table) is np:
        return np.einsum("...k->...", table, dtype=dtype)
    return table.sum(-1, dtype=dtype)


def roundings(terms: AnyArray, rescaled_in_working_precision: bool = True) -> AnyArray:
    """The worst case for a sum of `terms` products, and as much again for rescaling its row."""
    return (terms > 1) * (terms + 1) * (2 if rescaled_in_working_precision else 1)
