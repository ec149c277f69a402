"""The arguments that all solvers share are checked here, and joined to the model."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from numpy.typing import ArrayLike

from softdp._api.risk import checked_risk
from softdp._api.sizes import require_room
from softdp._backend.batching import raise_rank
from softdp._core.arrays import AnyArray, Shape, as_array, is_traced, pad_rank, widen
from softdp._core.checks import Checks, common_batch, shaped
from softdp._core.markers import PerState, PerStep, unmarked
from softdp._expectations.entropic import Entropic
from softdp._model.arguments import without_time
from softdp._model.arrays import ModelArrays
from softdp._model.mdp import MDP, arrays_of
from softdp._model.policies import checked_policy
from softdp._regularisers.base import Regulariser
from softdp._regularisers.custom import maximiser_of
from softdp._regularisers.maximiser import Maximiser
from softdp._regularisers.shannon import SHANNON, LogSumExp
from softdp._solvers.bellman import BellmanOperator
from softdp._solvers.task import Settings
from softdp._transitions.outcomes import Outcomes

MOST_ITERATIONS = 2**30  # a count of backups must fit in 32 bits
CORE_AXES = {"init": 1, "alphas": 2}

type Alpha = ArrayLike | PerStep | PerState


class Options(NamedTuple):
    """Checked arguments, all with the same number of batch axes."""

    alpha: AnyArray
    valid: AnyArray
    tol: AnyArray | None = None
    max_iter: AnyArray | None = None
    init: AnyArray | None = None  # [..., S]
    alphas: AnyArray | None = None  # [..., T or 1, S or 1], of which `alpha` is the largest
    risk: AnyArray | None = None
    regulariser: Maximiser = LogSumExp()


def lane_options(
    mdp: MDP,
    alpha: Alpha,
    *,
    tol: ArrayLike | None = None,
    max_iter: ArrayLike | None = None,
    init: ArrayLike | None = None,
    regulariser: Regulariser = SHANNON,
    risk: ArrayLike = 0.0,
    **batches: Shape,
) -> Options:
    """Check a solver's arguments. `batches` names the batch shapes of any further ones."""
    checks, dtype = Checks(), mdp.dtype
    alpha, by_step, by_state = unmarked(alpha)
    alphas = shaped("alpha", alpha, (mdp.num_states,)[:by_state])
    if by_step:
        without_time("alpha", alphas.shape[: alphas.ndim - by_state], mdp.horizon)
    alphas = checks.alpha(alphas, dtype, by_step + by_state).astype(dtype)
    options = {"alpha": alphas}
    if by_step or by_state:
        alphas = alphas[..., None] if not by_state else alphas if by_step else alphas[..., None, :]
        options["alpha"] = alphas.max((-2, -1))
    maximiser = checked_regulariser(regulariser, mdp.num_actions, dtype, arrays_of(mdp).log_weights)
    if (theta := checked_risk(checks, mdp, risk)) is not None:
        options["risk"] = theta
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
    if by_step or by_state:
        options["alphas"] = alphas

    traced, one_step = is_traced(options, arrays_of(mdp).rewards), "value" in batches
    require_room(mdp, batch, traced, theta is not None, one_step)
    return Options(
        **{key: pad_rank(x, len(batch) + CORE_AXES.get(key, 0)) for key, x in options.items()},
        regulariser=maximiser,
    )


def checked_regulariser(
    regulariser: Regulariser, actions: int, dtype: np.dtype, log_weights: AnyArray | None
) -> Maximiser:
    """The kernels of a regulariser that suits these action weights."""
    maximiser = maximiser_of(regulariser, actions, dtype)
    if log_weights is not None and not isinstance(maximiser, LogSumExp):
        raise ValueError(
            f"regulariser {type(regulariser).__name__} takes no action weights; only Shannon does"
        )
    return maximiser


def policy_options(
    mdp: MDP, policy: ArrayLike, alpha: Alpha, **limits: Any
) -> tuple[AnyArray, Options]:
    """The same with a policy, which comes back as probabilities with the options' batch axes."""
    probabilities, valid = checked_policy(mdp, policy)
    core = 2 if mdp.horizon is None else 3
    options = lane_options(mdp, alpha, **limits, policy=probabilities.shape[:-core])
    options = options._replace(valid=options.valid & valid)
    return pad_rank(probabilities, options.alpha.ndim + core), options


def task(model: ModelArrays, options: Options) -> tuple[BellmanOperator, Settings]:
    """What to solve, and how well. This runs inside a compiled program."""
    alpha, valid, tol, max_iter, init, alphas, risk, regulariser = jax.tree.map(
        jnp.asarray, options
    )
    model = raise_rank(model, alpha.ndim - model.rank)
    warm_start = init if model.horizon is None else model.paid_at_the_end()
    settings = Settings(model.at(0).valid & valid, tol, max_iter, warm_start)
    if isinstance(regulariser, LogSumExp):
        regulariser = LogSumExp(keeps_tiny_bonus=tol is None or "total" in model.criteria)
    alpha = alpha if alphas is None else lax.stop_gradient(alpha)
    if model.timed or (alphas is not None and alphas.shape[-2] > 1):
        model, (alpha, risk) = (
            model.with_time(),
            jax.tree.map(lambda x: x[..., None], (alpha, risk)),
        )
    elif alphas is not None:
        alphas = alphas[..., 0, :]
    operator = BellmanOperator.of(model, alpha, regulariser, alphas)
    if risk is not None:
        paid = model.outcomes.rewards if isinstance(model.outcomes, Outcomes) else None
        operator = operator._replace(expectation=Entropic(risk, jax.tree.map(jnp.asarray, paid)))
    return operator.over_time() if model.timed else operator, settings


def temperatures(options: Options, status: Array, timed: bool) -> Array:
    """α for a result with this status, whose further axes may be those of time and the states."""
    if options.alphas is None:
        return jnp.broadcast_to(options.alpha, status.shape)
    alphas = options.alphas if timed else options.alphas[..., 0, :]
    return jnp.broadcast_to(alphas, status.shape + alphas.shape[status.ndim :])
