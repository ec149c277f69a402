"""These are the array operations whose plain forms XLA compiles badly on some device or version."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from softdp._backend.profile import profile
from softdp._core.arrays import AnyArray

EXACT_IN_FLOAT32 = 2**24  # every integer up to this


def materialised[T](x: T) -> T:
    """The same arrays, but computed once and written to memory, not fused into what reads them.

    On a CPU, a long reduction that absorbs the arithmetic before it can be 30 times slower.
    """
    return lax.optimization_barrier(x)


def _fold(
    pairwise: Callable, whole: Callable, x: Array, axis: int, keepdims: bool = False
) -> Array:
    if x.shape[axis] > profile().unrolled_axis:
        return whole(materialised(x), axis=axis, keepdims=keepdims)
    slices = (lax.index_in_dim(x, i, axis) for i in range(x.shape[axis]))
    folded = functools.reduce(pairwise, slices)
    return folded if keepdims else lax.squeeze(folded, [axis])


def total(x: Array, axis: int, keepdims: bool = False) -> Array:
    """The sum over an axis that may be short."""
    return _total(x, axis, keepdims)


@functools.partial(jax.custom_jvp, nondiff_argnums=(1, 2))
def _total(x: Array, axis: int, keepdims: bool) -> Array:
    return _fold(lax.add, jnp.sum, x, axis, keepdims)


# Reverse mode would pad each slice with zeros and add them up, where a plain sum only broadcasts.
_total.defjvp(lambda axis, keep, x, dx: (_total(*x, axis, keep), dx[0].sum(axis, keepdims=keep)))


def largest(x: Array, axis: int, keepdims: bool = False) -> Array:
    """The maximum over an axis that may be short."""
    return _fold(lax.max, jnp.max, x, axis, keepdims)


def first_true(flags: Array, axis: int) -> Array:
    """The index of the first True on an axis; ten times faster than `argmax` on a long one."""
    # On a CPU, only floats have a fast minimum over a long axis.
    length = flags.shape[axis]
    if not profile().unrolled_axis < length <= EXACT_IN_FLOAT32:
        index = lax.broadcasted_iota(np.int32, flags.shape, axis)
        return _fold(lax.min, jnp.min, jnp.where(flags, index, length - 1), axis)
    places = np.arange(length, dtype=np.float32).reshape(-1, *[1] * (flags.ndim - axis - 1))
    return materialised(jnp.where(flags, places, length - 1)).min(axis).astype(np.int32)


def max_norm(vectors: Array) -> Array:
    """The largest magnitude in each lane: `[S, L]` to `[L]`."""
    return materialised(jnp.abs(vectors)).max(0)


def take(table: AnyArray, index: AnyArray | tuple[AnyArray, ...]) -> Array:
    """`table[index]` for indices known to be in range."""
    return jnp.asarray(table).at[index].get(mode="promise_in_bounds", wrap_negative_indices=False)


def scatter_add(sums: Array, index: AnyArray, amounts: Array) -> Array:
    """Add `amounts` to `sums[index]`, for indices known to be in range."""
    return sums.at[index].add(amounts, mode="promise_in_bounds", wrap_negative_indices=False)


def in_full_precision[T](function: Callable[[], T]) -> T:
    """`function()`, with its matrix products exact; a GPU would round float32 to 10 bits.

    A CPU always uses full precision, and asking for it selects a kernel ten times slower.
    """

    def at(precision: str) -> T:
        with jax.default_matmul_precision(precision):
            return function()

    return lax.platform_dependent(cpu=lambda: at("default"), default=lambda: at("highest"))


def product(matrix: AnyArray, vectors: AnyArray) -> Array:
    """A matrix product in full precision."""
    return in_full_precision(lambda: jnp.matmul(matrix, vectors))


def entry(array: Array, index: Array) -> Array:
    """`array[index]` in a `scalar_loop`, for an index that is not negative."""
    return lax.dynamic_index_in_dim(array, index, 0, False, allow_negative_indices=False)


def with_entry(array: Array, index: Array, value: Array) -> Array:
    """The array with one entry changed, in a `scalar_loop`."""
    return lax.dynamic_update_index_in_dim(array, value, index, 0, allow_negative_indices=False)


def scalar_loop[T](count: AnyArray, step: Callable[[Array, T], T], state: T) -> T:
    """A loop over single numbers, for a CPU.

    XLA compiles a loop into one kernel if its body touches under a kilobyte. A step then takes a
    few nanoseconds. It would take a hundred times longer if it were widened to many lanes.
    """
    return lax.fori_loop(np.int32(0), count, step, state)


def from_host(function: Callable[..., object], like: object, *arguments: AnyArray) -> Any:
    """Call a NumPy function of integers and flags, whose results have the shapes of `like`."""
    shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), like)
    return jax.pure_callback(function, shapes, *arguments, vmap_method="sequential")
