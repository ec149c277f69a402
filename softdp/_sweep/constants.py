"""This module finds the floating-point numbers that an operator's function works with."""

from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Literal

from softdp._transitions.operator import Operator


def operator_numbers(operator: Operator, value: np.ndarray) -> list[np.ndarray]:
    """Flat arrays of the operator's `params`, and of all that its function closes over.

    The single numbers come last and in order of size, since a release of JAX may move them.
    """
    traced = jax.make_jaxpr(operator.expect)(operator.params, value)
    found = [*jax.tree.leaves(operator.params), *_constants(traced)]
    floats = [
        np.ravel(np.asarray(x)) for x in found if jnp.issubdtype(jax.typeof(x).dtype, jnp.floating)
    ]
    singles = np.sort([float(x[0]) for x in floats if x.size == 1])
    return [*(x for x in floats if x.size > 1), singles]


def _constants(program: Any) -> Iterator[Any]:
    """The constants of a traced function, with those of its loops, branches and inner calls."""
    yield from getattr(program, "consts", ())
    for equation in getattr(program, "eqns", ()):
        yield from (x.val for x in equation.invars if isinstance(x, Literal))
        for part in jax.tree.leaves(list(equation.params.values())):
            yield from _constants(part)
