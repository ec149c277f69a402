"""The arguments that all solvers share are checked here, and joined to the model."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from numpy.typing import ArrayLike

from softdp._backend.batching import raise_rank
from softdp._core.arrays import AnyArray, Shape, as_array, is_traced, pad_rank, widen
from softdp._core.checks import Checks, common_batch, shaped
from softdp._core.memory import require_memory
from softdp._model.arrays import ModelArrays
from softdp._model.mdp import MDP, arrays_of
from softdp._model.policies import checked_policy
from softdp._regularisers.shannon import Shannon
from softdp._solvers.bellman import BellmanOperator
from softdp._solvers.task import Floors, Settings

MOST_ITERATIONS = 2**30  # a count of backups must fit in 32 bits


class Options(NamedTuple):
    """Checked arguments, all with the same number of batch axes."""

    alpha: AnyArray
    valid: AnyArray
    tol: AnyArray | None = None
    max_iter: AnyArray | None = None
    init: AnyArray | None = None  # [..., S]


def lane_options(
    mdp: MDP,
    alpha: ArrayLike,
    *,
    tol: ArrayLike | None = None,
    max_iter: ArrayLike | None = None,
    init: ArrayLike | None = None,
    **batches: Shape,
) -> Options:
    """Check a solver's arguments. `batches` names the batch shapes of any further ones."""
    checks, dtype = Checks(), mdp.dtype
    options = {"alpha": checks.alpha(alpha, dtype).astype(dtype)}
    if tol is not None:
        tol = widen(as_array("tol", tol), dtype)
        checks.refuse("tol", ~(tol > 0), tol, "is {}; it must be positive")
        options["tol"] = tol.clip(max=np.finfo(dtype).max).astype(dtype)
    if max_iter is not None:
        max_iter = widen(as_array("max_iter", max_iter), dtype)
        checks.refuse("max_iter", ~(max_iter >= 1), max_iter, "is {}; it must be at least 1")
        options["max_iter"] = max_iter.clip(1, MOST_ITERATIONS).astype(np.int32)
    batches |= {name: x.shape for name, x in options.items()}
    if init is not None:
        init = shaped("init", init, (mdp.num_states,))
        if mdp.horizon is None:  # backward induction has no use for a starting point
            options["init"] = checks.finite("init", init, dtype, 1).astype(dtype)
            batches["init"] = init.shape[:-1]
    batch = common_batch(mdp=mdp.batch_shape, **batches)
    if 0 in batch:
        raise ValueError(f"the batch is empty: its shape is {batch}")
    options["valid"] = checks.valid

    # Under the caller's `jit`, a Q that is never read is never stored.
    traced = is_traced(options, arrays_of(mdp).rewards)
    entries = math.prod(batch) * (mdp.horizon or 1) * mdp.num_states
    require_memory(
        entries * (1 if traced else 1 + mdp.num_actions) * dtype.itemsize,
        f"the result, for {math.prod(batch):,} lanes of {mdp.num_states:,} states,",
        "softdp.sweep runs a large grid in chunks.",
    )
    return Options(**{key: pad_rank(x, len(batch) + (key == "init")) for key, x in options.items()})


def policy_options(
    mdp: MDP, policy: ArrayLike, alpha: ArrayLike, **limits: ArrayLike | None
) -> tuple[AnyArray, Options]:
    """The same with a policy, which comes back as probabilities with the options' batch axes."""
    probabilities, valid = checked_policy(mdp, policy)
    core = 2 if mdp.horizon is None else 3
    options = lane_options(mdp, alpha, **limits, policy=probabilities.shape[:-core])  # type: ignore[arg-type]
    options = options._replace(valid=options.valid & valid)
    return pad_rank(probabilities, options.alpha.ndim + core), options


def task(model: ModelArrays, options: Options) -> tuple[BellmanOperator, Settings]:
    """What to solve, and how well. This runs inside a compiled program."""
    alpha, valid, tol, max_iter, init = jax.tree.map(jnp.asarray, options)
    model = raise_rank(model, alpha.ndim - model.discount.ndim)
    warm_start = init if model.horizon is None else model.final_value
    by_state = tol is None or "total" in model.criteria
    least = floors(model, alpha) if by_state else None
    settings = Settings(model.valid & valid, least, tol, max_iter, warm_start)
    return BellmanOperator.of(model, alpha, Shannon(keeps_tiny_bonus=by_state)), settings


def floors(model: ModelArrays, alpha: Array) -> Floors:
    """The least that the own scale of a state can be, in each lane."""
    sizes = jnp.abs(lax.stop_gradient(model.rewards))
    if model.terminal is not None:
        sizes = jnp.where(model.terminal[..., None], jnp.inf, sizes)
    smallest = jnp.where(sizes > 0, sizes, jnp.inf).min((-2, -1))
    # A model without any reward collects only its bonus.
    smallest = jnp.where(smallest < jnp.inf, smallest, lax.stop_gradient(alpha))
    if model.exit_prob is not None:  # an episode ends once, so the floor may be paid out then
        sizes += lax.stop_gradient(model.exit_prob) * smallest[..., None, None]
    return Floors(smallest, sizes.min((-2, -1)))
