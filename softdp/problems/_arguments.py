"""The problems read their numeric arguments here, whether those are concrete or traced."""

from numpy.typing import ArrayLike

from softdp._core.arrays import AnyArray, as_array


def number(name: str, x: ArrayLike) -> AnyArray:
    """An argument as an array. Like arithmetic, this raises a `TypeError` for text or None."""
    try:
        return as_array(name, x)
    except ValueError as error:
        raise TypeError(str(error)) from None
