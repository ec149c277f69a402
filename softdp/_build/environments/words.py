"""A pytree is stored as one row of 32-bit words, so that equal rows mean equal pytrees."""

import dataclasses
import itertools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from softdp._core.arrays import AnyArray, namespace

WORD_BYTES = 4


def is_key(x: Any) -> bool:
    """Whether this is, or describes, an array of typed PRNG keys."""
    return jnp.issubdtype(x.dtype, jax.dtypes.prng_key)


@dataclasses.dataclass(frozen=True)
class Layout:
    """Where each leaf of a pytree lies in its row.

    All NaNs are written alike. So are 0.0 and −0.0, unless `signed_zeros` is set.
    """

    tree: Any
    leaves: tuple[jax.ShapeDtypeStruct, ...]
    signed_zeros: bool = True

    @staticmethod
    def of(example: Any, signed_zeros: bool = True) -> "Layout":
        leaves, tree = jax.tree.flatten(example)
        return Layout(
            tree, tuple(jax.ShapeDtypeStruct(x.shape, x.dtype) for x in leaves), signed_zeros
        )

    @property
    def example(self) -> Any:
        return self.tree.unflatten(self.leaves)

    @property
    def names(self) -> list[str]:
        paths = jax.tree.leaves_with_path(self.example)
        return [f"state{jax.tree_util.keystr(path)}" for path, _ in paths]

    @property
    def columns(self) -> list[slice]:
        ends = itertools.accumulate(map(_width, self.leaves), initial=0)
        return list(itertools.starmap(slice, itertools.pairwise(ends)))

    @property
    def width(self) -> int:
        return sum(map(_width, self.leaves))

    def cast(self, value: Any) -> Any:
        """The same pytree with the dtypes of this layout."""
        pairs = zip(jax.tree.leaves(value), self.leaves, strict=True)
        return self.tree.unflatten(
            x if is_key(like) else jnp.asarray(x).astype(like.dtype) for x, like in pairs
        )

    def pack(self, value: Any) -> Array:
        """One pytree as `[width]` words."""
        leaves = jax.tree.leaves(self.cast(value))
        return jnp.concatenate([_words(x, self.signed_zeros).ravel() for x in leaves])

    def unpack(self, rows: AnyArray) -> Any:
        """The pytree in `[..., width]` words. NumPy rows give NumPy leaves, and compile nothing."""
        pairs = zip(self.columns, self.leaves, strict=True)
        return self.tree.unflatten(_leaf(rows[..., part], like) for part, like in pairs)


def _plain(like: Any) -> Any:
    return jax.eval_shape(jax.random.key_data, like) if is_key(like) else like


def _width(like: Any) -> int:
    like = _plain(like)
    return math.prod(like.shape) * max(like.dtype.itemsize // WORD_BYTES, 1)


def _words(x: Array, signed_zeros: bool) -> Array:
    if is_key(x):
        return jax.random.key_data(x)
    if jnp.issubdtype(x.dtype, jnp.complexfloating):
        return _words(jnp.stack([x.real, x.imag], -1), signed_zeros)
    if x.dtype == bool:
        return x.astype(jnp.uint32)
    unsigned = np.dtype(f"u{x.dtype.itemsize}")
    bits = lax.bitcast_convert_type(x, unsigned)
    if jnp.issubdtype(x.dtype, jnp.floating):
        bits = jnp.where(jnp.isnan(x), np.array(np.nan, x.dtype).view(unsigned), bits)
        if not signed_zeros:  # on the bits, because XLA takes subnormal numbers for 0
            bits = jnp.where(bits << 1 == 0, 0, bits)
    if x.dtype.itemsize < WORD_BYTES:
        return bits.astype(jnp.uint32)
    return lax.bitcast_convert_type(bits, jnp.uint32)


def _leaf(words: Any, like: Any) -> Any:
    plain = _plain(like)
    if plain.dtype.itemsize < WORD_BYTES:
        words = words.astype(f"u{plain.dtype.itemsize}")
    elif namespace(words) is np:
        words = np.ascontiguousarray(words)
    leaf = words != 0 if plain.dtype == bool else words.view(plain.dtype)
    leaf = leaf.reshape(words.shape[:-1] + plain.shape)
    return jax.random.wrap_key_data(leaf, dtype=like.dtype) if is_key(like) else leaf
