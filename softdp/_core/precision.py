"""This is what each precision promises, and aims for, when no tolerance is given."""

from typing import NamedTuple

import numpy as np


class Precision(NamedTuple):
    """Errors here are shares of a state's own scale (docs/mathematics.md)."""

    roundoff: float  # half the distance from 1 to the next number
    promise: float  # the error that the manual allows
    aim: float  # the error that a solver works towards, which leaves a margin
    finest: float  # one pass of a solver chases no smaller share of its largest value
    resolved_range: float  # at γ = 1, a pass settles the states at most this far below its largest
    worst_linear_error: float  # a linear solve that rounding may spoil by more than this fails


_PRECISIONS = {
    np.dtype(np.float32): Precision(2.0**-24, 1e-4, 1e-6, 1e-6, 2.0**7, 1e-3),
    np.dtype(np.float64): Precision(2.0**-53, 1e-9, 1e-10, 1e-13, 2.0**10, 1e-6),
}


def precision(dtype: np.dtype) -> Precision:
    """The figures for float32 or float64."""
    return _PRECISIONS[dtype]
