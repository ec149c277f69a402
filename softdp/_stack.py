"""Batching a list of models."""

import dataclasses
from collections.abc import Iterable

import jax
import jax.numpy as jnp

from softdp._arrays import Array, as_array, namespace, to_device
from softdp._checks import require_memory
from softdp._formats.base import Format
from softdp._mdp import MDP, parts_of
from softdp._parts import Parts

_OPTIONAL = ("exit_prob", "terminal", "log_weights", "initial", "final_value")


def stack(mdps: Iterable[MDP]) -> MDP:
    """One model with a new first batch axis. The models must have the same size and horizon.

    Tables of different formats or widths are brought to a common one. Operators must share their
    functions and the shapes of their params.
    """
    mdps = list(mdps)
    if not mdps:
        raise ValueError("stack needs at least one model")
    parts = [parts_of(mdp) for mdp in mdps]
    sizes = [(m.num_states, m.num_actions, m.horizon, m.batch_shape) for m in mdps]
    for i, size in enumerate(sizes):
        if size != sizes[0]:
            raise ValueError(
                f"mdps[{i}] has (S, A, horizon, batch) = {size}, but mdps[0] has {sizes[0]}"
            )
    used = [name for name in _OPTIONAL if any(getattr(p, name) is not None for p in parts)]
    kernels = _alike([p.kernel for p in parts], len(mdps[0].batch_shape))
    parts = [_filled(mdp, used, kernel) for mdp, kernel in zip(mdps, kernels, strict=True)]
    needed = len(mdps) * sum(x.nbytes for x in jax.tree.leaves(parts[0]))
    require_memory(
        needed, f"a stack of {len(mdps):,} models", "Use softdp.Sparse, or smaller stacks."
    )

    def join(*leaves: Array) -> Array:
        arrays = [as_array("mdps", x) for x in leaves]
        xp = namespace(*arrays)
        return to_device(xp.stack(xp.broadcast_arrays(*arrays)))

    names = mdps[0]._names if all(m._names == mdps[0]._names for m in mdps) else (None, None)
    return MDP.tree_unflatten(names, (jax.tree.map(join, *parts),))


def _filled(mdp: MDP, used: list[str], kernel: Format) -> Parts:
    """The parts of a model, with defaults in place of the optional ones that others have."""
    parts = parts_of(mdp)
    defaults: dict[str, Array] = {
        name: jnp.log(mdp.action_weights) if name == "log_weights" else getattr(mdp, name)
        for name in used
        if getattr(parts, name) is None
    }
    return dataclasses.replace(parts, kernel=kernel, **defaults)


def _alike(kernels: list[Format], rank: int) -> list[Format]:
    def layout(kernel: Format) -> tuple:
        leaves, tree = jax.tree.flatten(kernel)
        return tree, [x.shape[rank:] for x in leaves]

    if all(layout(kernel) == layout(kernels[0]) for kernel in kernels):
        return kernels
    tables = [kernel.tabulated() for kernel in kernels]
    width = max(table.probs.shape[-1] for table in tables)

    def widened(x: Array) -> Array:
        x = as_array("mdps", x)
        return namespace(x).pad(x, [(0, 0)] * (x.ndim - 1) + [(0, width - x.shape[-1])])

    return [jax.tree.map(widened, table) for table in tables]
