"""These rules mark results that have no derivative, so that asking for one raises an error.

The error waits until the derivative is really used. A result that goes through `stop_gradient`,
or that the loss ignores, is therefore fine inside `grad`.
"""

import functools
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir


def frozen[T](tree: T) -> T:
    """`stop_gradient`, but what is concrete stays concrete under `jit`."""
    return jax.tree.map(lambda x: lax.stop_gradient(x) if _is_traced_float(x) else x, tree)


def no_derivative[T](result: T, inputs: Any, message: str) -> T:
    """`result`, whose derivative in `inputs`, or in anything else, raises a `TypeError`."""
    leaves, structure = jax.tree.flatten(result)
    causes = [x for x in (*leaves, *jax.tree.leaves(inputs)) if _is_traced_float(x)]
    if not causes:
        return result
    return jax.tree.unflatten(
        structure,
        [
            _marked(message, x, causes) if jnp.issubdtype(x.dtype, jnp.floating) else x
            for x in leaves
        ],
    )


def _is_traced_float(x: Any) -> bool:
    return isinstance(x, jax.core.Tracer) and jnp.issubdtype(x.dtype, jnp.floating)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _marked(message: str, x: jax.Array, causes: list[jax.Array]) -> jax.Array:
    return x


@_marked.defjvp
def _marked_jvp(message: str, primals: tuple, tangents: tuple) -> tuple[jax.Array, jax.Array]:
    x = _marked(message, *primals)
    cause = sum(tangent.sum().astype(x.dtype) for tangent in tangents[1])
    return x, jnp.broadcast_to(_missing.bind(cause, message=message), x.shape)


def _refuse(*_: Any, message: str) -> NoReturn:
    raise TypeError(message)


# A tangent that can be traced, but not computed, compiled or transposed.
_missing = Primitive("missing_derivative")
_missing.def_abstract_eval(lambda cause, *, message: cause)
_missing.def_impl(_refuse)
mlir.register_lowering(_missing, _refuse)
ad.deflinear2(_missing, _refuse)
batching.defvectorized(_missing)
