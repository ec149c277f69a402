"""Users' integers, made safe to compute with."""

import jax
import numpy as np


def wide_integers[T](x: T) -> T:
    """The same integers in a signed type of at least 32 bits. Anything else passes through.

    Arithmetic in a narrower or unsigned type wraps around silently, and JAX also wraps the Python
    integer that such an array is compared with. An unsigned number too large for the new type
    becomes negative, so a check of its range still refuses it.
    """
    dtype = getattr(x, "dtype", None)
    if not isinstance(dtype, np.dtype) or dtype.kind not in "iu":
        return x
    wide = np.dtype(np.int32 if dtype.itemsize < 4 else np.int64 if dtype.kind == "u" else dtype)
    if isinstance(x, jax.Array):
        wide = jax.dtypes.canonicalize_dtype(wide)
    return x if wide == dtype else x.astype(wide)  # type: ignore[attr-defined]
