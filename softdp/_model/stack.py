"""A list of models becomes one batch, once they are brought to a common form."""

import dataclasses
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from softdp._core.arrays import AnyArray, as_array, float_type, namespace, to_device
from softdp._core.memory import require_memory
from softdp._model.arrays import ModelArrays
from softdp._model.mdp import MDP, arrays_of, from_model_arrays, refuse_sharded
from softdp._model.outcomes import Kept, on_host, successors_of, written_out
from softdp._transitions.base import Format
from softdp._transitions.outcomes import Averaged, Outcomes
from softdp._transitions.rows import normalise_rows

_OPTIONAL = ("exit_prob", "terminal", "log_weights", "initial", "final_value", "terminal_value")
_BY_STATE = {"state_discount": "discount", "state_one_minus_discount": "one_minus_discount"}


def stack(mdps: Iterable[MDP]) -> MDP:
    """Join models of the same size and horizon into one batch.

    Tables of different formats or widths are brought to a common one. A float32 model among
    float64 ones is widened, and its error bound still covers the digits that it has lost. Rewards
    that depend on the outcome are kept, unless one of the models has only their means.

    Args:
        mdps: N models. If they are operators, they must share their functions and the shapes of
            their `params`.

    Returns:
        An `MDP` whose first batch axis has length N. It keeps the names if all the models agree.

    Raises:
        ValueError: If there is no model, if their sizes differ, or if one is sharded.
        TooLargeError: If the batch does not fit in memory.

    Example:
        >>> import softdp
        >>> forests = softdp.stack(softdp.problems.forest(fire=fire) for fire in (0.1, 0.8))
        >>> print(softdp.solve(forests).action)
        [[0 0 0]
         [0 1 0]]
    """
    mdps = list(mdps)
    if not mdps:
        raise ValueError("stack needs at least one model")
    models = [arrays_of(mdp) for mdp in mdps]
    for mdp in mdps:
        refuse_sharded(mdp, "stack", "Stack the models first, and shard the result.")
    sizes = [(m.num_states, m.num_actions, m.horizon, m.batch_shape) for m in mdps]
    for i, size in enumerate(sizes):
        if size != sizes[0]:
            raise ValueError(
                f"mdps[{i}] has (S, A, horizon, batch) = {size}, but mdps[0] has {sizes[0]}"
            )
    if any(model.timed for model in models):
        models = [model.with_time() for model in models]
    used = [
        name
        for name in (*_OPTIONAL, *_BY_STATE)
        if any(getattr(p, name) is not None for p in models)
    ]
    dtype = float_type(*(model.rewards for model in models))
    kernels = _alike([_in_precision(model, dtype) for model in models], models[0].discount.ndim)
    criteria = tuple(sorted({name for model in models for name in model.criteria}))
    models = [
        dataclasses.replace(_filled(model, used), kernel=kernel, criteria=criteria, outcomes=kept)
        for model, kernel, kept in zip(models, kernels, _outcomes(models, dtype), strict=True)
    ]
    needed = len(mdps) * sum(x.nbytes for x in jax.tree.leaves(models[0]))
    require_memory(
        needed, f"a stack of {len(mdps):,} models", "Use softdp.Sparse, or smaller stacks."
    )

    def join(*leaves: AnyArray) -> Array:
        arrays = [as_array("mdps", x) for x in leaves]
        xp = namespace(*arrays)
        return to_device(xp.stack(xp.broadcast_arrays(*arrays)))

    names = mdps[0]._names if all(m._names == mdps[0]._names for m in mdps) else (None, None)
    return from_model_arrays(jax.tree.map(join, *models), names)


def _in_precision(model: ModelArrays, dtype: np.dtype) -> Format:
    """The model's transitions, with rows that sum to 1 in this precision."""
    if model.rewards.dtype == dtype:
        return model.kernel
    return model.kernel.normalised(model.rewards.shape[-2], model.rewards.shape[-1], dtype)[0]


def _filled(model: ModelArrays, used: list[str]) -> ModelArrays:
    """The arrays of a model, with defaults in place of the optional ones that others have."""
    mdp = from_model_arrays(dataclasses.replace(model, timed=False), (None, None))

    def default(name: str) -> Any:
        if name in _BY_STATE:
            return jnp.repeat(getattr(model, _BY_STATE[name])[..., None], mdp.num_states, -1)
        return jnp.log(mdp.action_weights) if name == "log_weights" else getattr(mdp, name)

    missing = (name for name in used if getattr(model, name) is None)
    return dataclasses.replace(model, **{name: default(name) for name in missing})


def _alike(kernels: list[Format], rank: int) -> list[Format]:
    def layout(kernel: Format) -> tuple:
        leaves, tree = jax.tree.flatten(kernel)
        return tree, [x.shape[rank:] for x in leaves]

    if all(layout(kernel) == layout(kernels[0]) for kernel in kernels):
        return kernels
    tables: list[Any] = [kernel.tabulated() for kernel in kernels]
    return _equally_wide(tables)


def _outcomes(models: list[ModelArrays], dtype: np.dtype) -> list[Kept]:
    """The outcomes of the models in a common form, which is a table if any model has one."""
    if all(model.outcomes is None for model in models):
        return [None] * len(models)
    room = max(x.size for model in models for x in jax.tree.leaves((model.kernel, model.outcomes)))
    tables = []
    for model in models:
        table = on_host(model.outcomes or written_out(model, room))
        if isinstance(table, Averaged):
            return [table] * len(models)
        if model.rewards.dtype != dtype:
            probs = normalise_rows("outcomes", table.probs, dtype)[0]
            table = Outcomes(table.next_states, probs, table.rewards.astype(dtype))
        tables.append(table)
    if any(table.next_states is not None for table in tables):
        tables = [Outcomes(successors_of(table), table.probs, table.rewards) for table in tables]
    return _equally_wide(tables)


def _equally_wide(tables: list[Any]) -> list[Any]:
    width = max(table.probs.shape[-1] for table in tables)

    def widened(x: AnyArray) -> AnyArray:
        x = as_array("mdps", x)
        return namespace(x).pad(x, [(0, 0)] * (x.ndim - 1) + [(0, width - x.shape[-1])])

    return [jax.tree.map(widened, table) for table in tables]
