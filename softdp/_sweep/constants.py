"""This module finds the floating-point numbers that an operator's function works with."""

import jax
import jax.numpy as jnp
import numpy as np

from softdp._core.programs import constants_of
from softdp._transitions.operator import Operator


def operator_numbers(operator: Operator, value: np.ndarray) -> list[np.ndarray]:
    """Flat arrays of the operator's `params`, and of all that its function closes over.

    The single numbers come last and in order of size, since a release of JAX may move them.
    """
    traced = jax.make_jaxpr(operator.expect)(operator.params, value)
    found = [*jax.tree.leaves(operator.params), *constants_of(traced)]
    floats = [
        np.ravel(np.asarray(x)) for x in found if jnp.issubdtype(jax.typeof(x).dtype, jnp.floating)
    ]
    singles = np.sort([float(x[0]) for x in floats if x.size == 1])
    return [*(x for x in floats if x.size > 1), singles]
