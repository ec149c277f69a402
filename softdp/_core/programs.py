"""This module reads the numbers in a traced program, which its text leaves out."""

from collections.abc import Iterator
from typing import Any

import jax
from jax.extend.core import Literal


def constants_of(program: Any) -> Iterator[Any]:
    """The constants of a traced function, with those of its loops, branches and inner calls."""
    yield from getattr(program, "consts", ())
    for equation in getattr(program, "eqns", ()):
        yield from (x.val for x in equation.invars if isinstance(x, Literal))
        for part in jax.tree.leaves(list(equation.params.values())):
            yield from constants_of(part)
