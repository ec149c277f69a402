"""This module makes quasi-random points. Here and in the fit, the last axis counts the points."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import ndtri
from scipy import special
from scipy.stats import qmc

from softdp._backend.kernels import materialised, total


def rule_size(dim: int) -> int:
    """How many points stand for one distribution in `dim` dimensions."""
    return 64 << (dim - 1).bit_length()


@functools.cache
def _net(dim: int, size: int) -> np.ndarray:
    points = qmc.Sobol(dim, seed=0).random_base2((size - 1).bit_length())[:size]
    return (points.T * 2**32).astype(np.uint32)


def shifted(key: Array, dim: int, size: int, dtype: np.dtype) -> Array:
    """`[dim, size]` Sobol points in (0, 1), shifted at random so that averages are unbiased."""
    bits = _net(dim, size) ^ materialised(jax.random.bits(key, (dim, 1), np.uint32))
    return ((bits >> 9).astype(dtype) + 0.5) * 2.0**-23


def normal(unit: Array) -> Array:
    """Standard normal points from uniform ones."""
    return materialised(ndtri(unit))


@functools.cache
def rule(dim: int, size: int, gaussian: bool) -> np.ndarray:
    """Fixed points for the standard normal, or the uniform on [−1, 1], exact for cubics."""
    half = size // 2
    cells = (np.floor(_net(dim, half) / 2**32 * half) + 0.5) / half
    if dim == 1:
        cells = cells / 2  # or the mirror image would repeat them
    points = special.ndtri(cells) if gaussian else 2 * cells - 1
    points = np.concatenate([points, -points], 1)
    moments = points @ points.T / size * (1 if gaussian else 3)
    return np.linalg.solve(np.linalg.cholesky(moments), points)


def times(a: Array, b: Array) -> Array:
    """`a @ b` over a short axis, in full precision on every device."""
    return total(a[..., None] * b[..., None, :, :], -2 % (max(a.ndim, b.ndim) + 1))


def inverse(factor: Array) -> Array:
    """The inverses of lower-triangular matrices."""
    identity = jnp.broadcast_to(jnp.eye(factor.shape[-1], dtype=factor.dtype), factor.shape)
    return jax.scipy.linalg.solve_triangular(factor, identity, lower=True)


def log_det(factor: Array) -> Array:
    """The log-determinants of triangular matrices."""
    return total(jnp.log(jnp.diagonal(factor, axis1=-2, axis2=-1)), factor.ndim - 2)
