"""A format reports what it found in the rows as they were given, and the model judges that."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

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
    underflow: AnyArray  # [...]: see `underflows`


def normalise_rows(name: str, given: AnyArray, dtype: np.dtype) -> tuple[AnyArray, Rows]:
    """Rescale a table of probabilities along its last axis."""
    probs = widen(given, dtype)
    bad = ~((probs >= 0) & (probs < np.inf))
    probs = zeroed(probs, bad)
    mass, terms = row_sums(probs, probs.dtype), row_sums(probs > 0, np.dtype(np.int32))
    terms, fault = terms.max((-2, -1)), Fault(name, bad, given, NO_PROBABILITY)
    lost = underflows(given, dtype, 3)
    rows = Rows(mass, terms, roundings(terms, probs.dtype == dtype), [fault], lost)
    return probs / where(mass > 0, mass, 1)[..., None], rows


def underflows(chances: AnyArray, dtype: np.dtype, core: int) -> AnyArray:
    """Whether the last `core` axes hold a positive number that `dtype` would flush to 0."""
    if not jnp.issubdtype(chances.dtype, jnp.floating):
        return np.zeros(chances.shape[: chances.ndim - core], bool)
    least = np.array(np.finfo(dtype).tiny).astype(chances.dtype)
    if namespace(chances) is jnp:  # a device compares such a number as 0, but not its bits
        bits = np.dtype(f"i{chances.dtype.itemsize}")
        chances = lax.bitcast_convert_type(lax.stop_gradient(chances), bits)
        least = least.view(bits)
    return ((chances > 0) & (chances < least)).any(tuple(range(-core, 0)))


def row_sums(table: AnyArray, dtype: np.dtype) -> AnyArray:
    """The sums along the last axis, without NumPy's slow `sum` over short rows."""
    if namespace(table) is np:
        return np.einsum("...k->...", table, dtype=dtype)
    return table.sum(-1, dtype=dtype)


def roundings(terms: AnyArray, rescaled_in_working_precision: bool = True) -> AnyArray:
    """The worst case for a sum of `terms` products, and as much again for rescaling its row."""
    return (terms > 1) * (terms + 1) * (2 if rescaled_in_working_precision else 1)
