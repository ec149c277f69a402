"""This is the control flow for blocks of lanes. A body masks its own work, lane by lane."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax


@jax.custom_batching.custom_vmap
def anywhere(flags: Array) -> Array:
    """Whether any flag is set, across an enclosing `vmap` too.

    On a batched condition, `lax.cond` would run both branches and copy what the lanes share.
    """
    return flags.any()


@anywhere.def_vmap
def _anywhere_in_batch(size: int, batched: list, flags: Array) -> tuple[Array, bool]:
    return anywhere(flags), False


def loop[T](running: Callable[[T], Array], body: Callable[[T], T], state: T, stride: int = 1) -> T:
    """Repeat the body for as long as any lane is running, `stride` times between two tests."""

    def several(state: T) -> T:
        return lax.fori_loop(0, stride, lambda _, state: body(state), state)

    return lax.while_loop(lambda s: anywhere(running(s)), several if stride > 1 else body, state)


def when[T](wanted: Array, update: Callable[[T], T], state: T) -> T:
    """`update(state)` if any lane wants it."""
    return lax.cond(anywhere(wanted), update, lambda state: state, state)


def select[T](condition: Array, new: T, old: T) -> T:
    """`where` on every leaf of a pytree whose last axis is the lane."""
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), new, old)


def only_if[T](condition: Array, make: Callable[[], T]) -> T:
    """`make()`, or unread memory of the same shapes."""
    make = jax.jit(make)
    shapes = jax.eval_shape(make)
    return lax.cond(
        condition, make, lambda: jax.tree.map(lambda x: jnp.empty(x.shape, x.dtype), shapes)
    )


def on_cpu_if[T](condition: Array, ask: Callable[[], T], declined: Callable[[], T]) -> T:
    """`ask()` if the condition holds on a CPU. A program for another device holds none of it."""
    return lax.platform_dependent(cpu=lambda: lax.cond(condition, ask, declined), default=declined)
