"""Array helpers that treat concrete and traced input alike.

Concrete input is handled in NumPy: that compiles nothing, and keeps float64 until the one cast
to the working precision. Tracers and arrays on an accelerator take the same code through `jnp`.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar, dataclass_transform

import jax
import jax.numpy as jnp
import numpy as np

Array = Any  # a NumPy array, a JAX array or a tracer
T = TypeVar("T")
P = ParamSpec("P")

UNROLL = 12  # on a CPU, XLA runs a shorter axis several times faster when it is written out


def static(**options: Any) -> Any:
    """A field of a `record` that is part of the compiled program, not an array."""
    return dataclasses.field(metadata={"static": True}, **options)


@dataclass_transform(frozen_default=True, field_specifiers=(static, dataclasses.field))
def record(cls: type[T]) -> type[T]:
    """Make a class a frozen dataclass and a pytree."""
    return jax.tree_util.register_dataclass(dataclasses.dataclass(frozen=True, eq=False)(cls))


def lenient(function: Callable[P, T]) -> Callable[P, T]:
    """Run under JAX's standard promotion rules, even in a program that has made them strict."""

    @functools.wraps(function)
    def wrapped(*args: P.args, **kwargs: P.kwargs) -> T:
        with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
            return function(*args, **kwargs)

    return wrapped


def concrete(x: Array) -> np.ndarray | None:
    """The value of `x` if it is known now, as it is under an un-jitted `grad`."""
    if isinstance(x, jax.core.Tracer):
        x = x.to_concrete_value()
    return None if x is None else np.asarray(jax.device_get(x) if _off_host(x) else x)


def _off_host(x: Array) -> bool:
    devices: Any = x.sharding.device_set if isinstance(x, jax.Array) else ()
    return any(device.platform != "cpu" for device in devices)


def namespace(*arrays: Array) -> Any:
    """`jnp` if any of the arrays is JAX's, otherwise NumPy."""
    return jnp if any(isinstance(x, jax.Array) for x in arrays) else np


def as_array(name: str, x: Any) -> Array:
    """A user's argument as a NumPy array, unless it is traced or on an accelerator."""
    if isinstance(x, jax.core.Tracer) or _off_host(x):
        return x
    try:
        array = np.asarray(x)
    except jax.errors.TracerArrayConversionError:
        return jnp.asarray(x)
    except ValueError as error:
        raise ValueError(f"{name} is not a rectangular array: {error}") from None
    if array.dtype.kind not in "biuf" and not jnp.issubdtype(array.dtype, jnp.floating):
        raise ValueError(f"{name} must hold real numbers, got {type(x).__name__} ({array.dtype})")
    return array


def float_type(*arrays: Array) -> np.dtype:
    """The working precision for these arrays: JAX's promotion, and at least float32."""
    floats = [x.dtype for x in arrays if jnp.issubdtype(x.dtype, jnp.floating)]
    wide = not floats or any(dtype.itemsize == 8 for dtype in floats)
    return np.dtype(jax.dtypes.canonicalize_dtype(np.float64 if wide else np.float32))


def widen(x: Array, dtype: np.dtype) -> Array:
    """`x` in the precision that validation works in: float64 on the host, else `dtype`."""
    return x.astype(dtype) if isinstance(x, jax.Array) else np.asarray(x, np.float64)


def to_device(x: Array, dtype: Any = None) -> Array:
    """A JAX array that stays concrete if `x` is, and shares no memory with the caller's."""
    if isinstance(x, jax.Array):
        return x if dtype is None else x.astype(dtype)
    # A CPU adopts memory that is aligned to 64 bytes, so this is the only copy made there.
    x = np.asarray(x)
    dtype = jax.dtypes.canonicalize_dtype(dtype or x.dtype)
    raw = np.empty(x.size * dtype.itemsize + 64, np.uint8)
    copy = raw[-raw.ctypes.data % 64 :][: raw.size - 64].view(dtype).reshape(x.shape)
    with jax.ensure_compile_time_eval(), np.errstate(over="ignore"):
        copy[...] = x
        return jax.device_put(copy)


def pad_rank(x: Array, ndim: int) -> Array:
    """`x` with axes of length one in front, up to `ndim` axes."""
    return x if x.ndim == ndim else x.reshape((1,) * (ndim - x.ndim) + x.shape)


def zeroed(x: Array, bad: Array) -> Array:
    """`x` with 0 for its bad entries. A concrete table without any is not copied."""
    xp = namespace(x, bad)
    return x if xp is np and not bad.any() else xp.where(bad, 0, x)


def repair(x: Array, bad: Array, fill: float) -> Array:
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


def stored(x: T) -> T:
    """The same arrays, but computed once and written to memory, not fused into what reads them."""
    return jax.lax.optimization_barrier(x)


def reducible(x: Array) -> Array:
    """The same array, for a long reduction to read.

    On a CPU, a reduction that absorbs the arithmetic before it can be 30 times slower. JAX 0.10
    drops barriers too early to prevent that, but stops at this rounding, which changes nothing.
    """
    if jnp.issubdtype(x.dtype, jnp.floating):
        x = jax.lax.reduce_precision(x, jnp.finfo(x.dtype).nexp, jnp.finfo(x.dtype).nmant)
    return stored(x)


def _fold(pairwise: Callable, whole: Callable, x: Array, axis: int) -> Array:
    if x.shape[axis] > UNROLL:
        return whole(reducible(x), axis=axis)
    parts = [jax.lax.index_in_dim(x, i, axis, keepdims=False) for i in range(x.shape[axis])]
    return functools.reduce(pairwise, parts)


def total(x: Array, axis: int) -> Array:
    """The sum over an axis that may be short."""
    return _fold(jax.lax.add, jnp.sum, x, axis)


def largest(x: Array, axis: int) -> Array:
    """The maximum over an axis that may be short."""
    return _fold(jax.lax.max, jnp.max, x, axis)


def first_true(flags: Array, axis: int) -> Array:
    """The index of the first True on an axis; ten times faster than `argmax` on a long one."""
    last = flags.shape[axis] - 1
    index = jax.lax.broadcasted_iota(np.int32, flags.shape, axis)
    return _fold(jax.lax.min, jnp.min, jnp.where(flags, index, last), axis)


def take(table: Array, index: Array) -> Array:
    """`table[index]` for indices known to be in range."""
    return jnp.asarray(table).at[index].get(mode="promise_in_bounds", wrap_negative_indices=False)


def scatter_add(sums: Array, index: Array, amounts: Array) -> Array:
    """Add `amounts` to `sums[index]`, for indices known to be in range."""
    return sums.at[index].add(amounts, mode="promise_in_bounds", wrap_negative_indices=False)
