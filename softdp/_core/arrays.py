"""These helpers treat concrete and traced input alike.

Concrete input is handled in NumPy: that compiles nothing, and keeps float64 until the one cast
to the working precision. Tracers and arrays on an accelerator take the same code through `jnp`.
"""

import functools
from collections.abc import Callable, Iterable
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from softdp._core.markers import PerState, PerStep

type AnyArray = jax.Array | np.ndarray  # it may still be on the host; a tracer is a `jax.Array`
type Shape = tuple[int, ...]

ALIGNMENT = 64  # bytes; XLA adopts host memory that is aligned like this, without a copy


def lenient[**P, T](function: Callable[P, T]) -> Callable[P, T]:
    """Run under JAX's standard promotion rules, even in a program that has made them strict."""

    @functools.wraps(function)
    def wrapped(*args: P.args, **kwargs: P.kwargs) -> T:
        with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
            return function(*args, **kwargs)

    return wrapped


def concrete(x: ArrayLike) -> np.ndarray | None:
    """The value of `x` if it is known now, as it is under an un-jitted `grad`."""
    known = x.to_concrete_value() if isinstance(x, jax.core.Tracer) else x
    if known is None:
        return None
    return np.asarray(jax.device_get(known) if _off_host(known) else known)


def _off_host(x: object) -> bool:
    devices: Iterable[Any] = x.sharding.device_set if isinstance(x, jax.Array) else ()
    return any(device.platform != "cpu" for device in devices)


def namespace(*arrays: object) -> ModuleType:
    """`jnp` if any of the arrays is JAX's, otherwise NumPy."""
    return jnp if any(isinstance(x, jax.Array) for x in arrays) else np


def where(condition: ArrayLike, x: ArrayLike, y: ArrayLike) -> AnyArray:
    """`where`, on the host if all three arguments are there."""
    return namespace(condition, x, y).where(condition, x, y)


def as_array(name: str, x: ArrayLike) -> AnyArray:
    """A user's argument as a NumPy array, unless it is traced or on an accelerator."""
    if isinstance(x, jax.Array) and (isinstance(x, jax.core.Tracer) or _off_host(x)):
        return x
    if isinstance(x, PerStep | PerState):
        raise ValueError(f"{name} cannot be {type(x).__name__} here")
    try:
        array = np.asarray(x)
    except jax.errors.TracerArrayConversionError:
        return jnp.asarray(x)
    except ValueError as error:
        raise ValueError(f"{name} is not a rectangular array: {error}") from None
    if array.dtype.kind not in "biuf" and not jnp.issubdtype(array.dtype, jnp.floating):
        raise ValueError(f"{name} must hold real numbers, got {type(x).__name__} ({array.dtype})")
    return array


def float_type(*arrays: AnyArray) -> np.dtype:
    """The working precision for these arrays: JAX's promotion, and at least float32."""
    floats = [x.dtype for x in arrays if jnp.issubdtype(x.dtype, jnp.floating)]
    wide = not floats or any(dtype.itemsize == 8 for dtype in floats)
    return np.dtype(jax.dtypes.canonicalize_dtype(np.float64 if wide else np.float32))


def widen(x: AnyArray, dtype: np.dtype) -> AnyArray:
    """`x` in the precision that validation works in: float64 on the host, else `dtype`."""
    return x.astype(dtype) if isinstance(x, jax.Array) else np.asarray(x, np.float64)


def to_device(x: ArrayLike, dtype: DTypeLike | None = None) -> jax.Array:
    """A JAX array that stays concrete if `x` is, and shares no memory with the caller's."""
    if isinstance(x, jax.Array):
        return x if dtype is None else x.astype(np.dtype(dtype))
    x = np.asarray(x)
    dtype = np.dtype(jax.dtypes.canonicalize_dtype(x.dtype if dtype is None else dtype))
    raw = np.empty(x.size * dtype.itemsize + ALIGNMENT, np.uint8)
    copy = raw[-raw.ctypes.data % ALIGNMENT :][: raw.size - ALIGNMENT].view(dtype).reshape(x.shape)
    with jax.ensure_compile_time_eval(), np.errstate(over="ignore"):
        copy[...] = x
        return jax.device_put(copy)


def pad_rank[A: AnyArray](x: A, ndim: int) -> A:
    """`x` with axes of length one in front, up to `ndim` axes."""
    return x if x.ndim == ndim else x.reshape((1,) * (ndim - x.ndim) + x.shape)  # type: ignore[return-value]


def zeroed(x: AnyArray, bad: AnyArray) -> AnyArray:
    """`x` with 0 for its bad entries. A concrete table without any is not copied."""
    return x if namespace(x, bad) is np and not bad.any() else where(bad, 0, x)


def is_traced(*trees: object) -> bool:
    """Whether `jit`, `vmap` or a derivative is tracing any leaf of these pytrees."""
    return any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(trees))
