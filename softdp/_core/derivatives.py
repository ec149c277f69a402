"""These rules keep a derivative from being silently zero where a lane or a function has none."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero

from softdp._core.arrays import AnyArray, namespace


def repair(x: AnyArray, bad: AnyArray, fill: float) -> AnyArray:
    """Put a harmless number in place of invalid entries, and let derivatives through.

    The lane is reported as invalid. This keeps its NaNs out of other lanes' gradients, without
    turning its own gradient into a silent zero.
    """
    if namespace(x, bad) is np:
        return np.where(bad, fill, x) if np.any(bad) else x
    return _repair(*jnp.broadcast_arrays(x, bad), fill)


@functools.partial(jax.custom_jvp, nondiff_argnums=(2,))
def _repair(x: Array, bad: Array, fill: float) -> Array:
    return jnp.where(bad, fill, x)


@_repair.defjvp
def _repair_jvp(fill: float, primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    return _repair(primals[0], primals[1], fill), tangents[0]


def per_entry(lanes: Array, like: Array) -> Array:
    """One number for each lane, shaped to broadcast against an array that leads with the lanes."""
    return lanes.reshape(lanes.shape + (1,) * (like.ndim - lanes.ndim))


@jax.custom_jvp
def spoil(x: Array, failed: Array) -> Array:
    """NaN in the failed lanes. Their derivative is NaN if the loss uses them, otherwise 0."""
    return jnp.where(per_entry(failed, x), jnp.nan, x)


@spoil.defjvp
def _spoil_jvp(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    return spoil(*primals), spoilt_tangent(tangents[0], primals[1])


def spoilt_tangent(tangent: Array, failed: Array) -> Array:
    """The tangent, with NaN where it has failed, unless it or its cotangent is 0 there."""

    def unless_unused(_: Callable, flow: Array) -> Array:
        return jnp.where(per_entry(failed, tangent) & (flow != 0), jnp.nan, flow)

    # A linear solve is the one public way to run a test like this on tangents and cotangents.
    return lax.custom_linear_solve(lambda v: v, tangent, unless_unused, symmetric=True)


@jax.custom_jvp
def without_derivative(x: Array, source: Array) -> Array:
    """`x`, whose derivative is NaN if the loss uses it and the scalar `source` moves."""
    return x


@without_derivative.defjvp
def _without_derivative_jvp(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    return primals[0], spoilt_tangent(
        jnp.broadcast_to(tangents[1], primals[0].shape), jnp.array(True)
    )


@jax.custom_jvp
def unknown_slope(x: Array, unknown: Array, source: Array) -> Array:
    """`x`, whose derivative in `source`, entry by entry, is NaN where it is `unknown` and used."""
    return x


def _unknown_slope_jvp(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    x, unknown, _ = primals
    own = tangents[0] if is_moving(tangents[0]) else jnp.zeros_like(x)
    if not is_moving(tangents[2]):
        return x, own
    return x, own + spoilt_tangent(jnp.where(unknown, tangents[2], 0), jnp.array(True))


unknown_slope.defjvp(_unknown_slope_jvp, symbolic_zeros=True)


def is_moving(tangent: Array | SymbolicZero) -> bool:
    """Whether a rule with `symbolic_zeros=True` is asked for the derivative in this argument."""
    return not isinstance(tangent, SymbolicZero) and tangent.dtype != jax.dtypes.float0


def tangent_of[T](function: Callable[[T], Array], primal: T, tangent: T) -> Array:
    """The JVP of `function(primal)`, with no work spent on the leaves that do not move."""
    leaves, tree = jax.tree.flatten(primal)
    moving = {i: x for i, x in enumerate(jax.tree.leaves(tangent)) if is_moving(x)}

    def of_moving(changed: dict[int, Array]) -> Array:
        return function(jax.tree.unflatten(tree, [changed.get(i, x) for i, x in enumerate(leaves)]))

    return jax.jvp(of_moving, ({i: leaves[i] for i in moving},), (moving,))[1]


def refuse_derivative[T](tree: T, message: str) -> T:
    """The same arrays, but differentiating them raises a `TypeError` with this message."""
    identity = jax.custom_jvp(lambda x: x)

    def rule(primals: tuple, tangents: tuple) -> tuple:
        if is_moving(tangents[0]):
            raise TypeError(message)
        return primals[0], tangents[0]

    identity.defjvp(rule, symbolic_zeros=True)
    return jax.tree.map(lambda x: identity(x) if isinstance(x, jax.core.Tracer) else x, tree)
