"""Under risk, the casts of a table can change the answer by more than the certificate allows for.

The reward of an outcome is rounded even where it cancels that of another. And a chance that has
underflowed counts after all, if the tilt towards its outcome is steep enough. Here every array has
an axis for time before that of the states.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from softdp._api.options import Options
from softdp._backend.batching import raise_rank
from softdp._core.derivatives import per_entry
from softdp._core.loops import when
from softdp._core.precision import precision
from softdp._core.status import CONVERGED, PRECISION_LIMIT
from softdp._model.arrays import ModelArrays
from softdp._solvers.task import Result
from softdp._transitions.outcomes import Outcomes

TABLE_SHARE = 1 / 8  # of `tol`, which is left for the rounding of the outcomes' rewards


def with_table_errors(result: Result, model: ModelArrays, options: Options) -> Result:
    """Add those errors to the bound, for a model from `with_outcomes`."""
    given = lax.stop_gradient((result, model, options))
    wanted = jnp.asarray(model.underflow) | isinstance(model.outcomes, Outcomes)
    bound, status = when(wanted, lambda _: _judged(*given), (given[0].error_bound, result.status))
    return result._replace(error_bound=bound, status=status)


def _judged(result: Result, model: ModelArrays, options: Options) -> tuple[Array, Array]:
    risk, alpha = jnp.asarray(options.risk), jnp.asarray(options.alpha)
    model = raise_rank(model, risk.ndim - model.rank).with_time()
    value, advantage = result.value, result.advantage
    if model.horizon is None:
        value, advantage = value[..., None, :], advantage[..., None, :, :]
    figures, q = precision(value.dtype), value[..., None] + advantage
    lost = errors = _of_lost_chances(model, per_entry(risk, q), value, q)
    if isinstance(model.outcomes, Outcomes):
        sizes = jnp.where(model.outcomes.probs > 0, jnp.abs(model.outcomes.rewards), 0).max(-1)
        errors += per_entry(model.roundings * model.roundoff, q) * sizes

    # An error in Q moves the backup only if that Q is near the best, for this α and these weights.
    weights = 0 if model.log_weights is None else jnp.abs(model.log_weights).max(-1, keepdims=True)
    reach = per_entry(alpha, q) * (2 * weights + math.log(q.shape[-1] / figures.roundoff))
    lifetime = jnp.minimum(1 / model.one_minus_discount.min(-1), model.horizon or jnp.inf)

    def effect(errors: Array) -> Array:
        counts = jnp.isfinite(q) & (advantage + errors >= -reach)
        return per_entry(lifetime, value) * jnp.where(counts, errors, 0).max(-1)

    bound = result.error_bound + effect(errors).max((-2, -1))
    if options.tol is None:
        short = (effect(lost) > figures.promise * jnp.abs(value)).any((-2, -1))
    else:
        short = bound > options.tol
    return bound, jnp.where((result.status == CONVERGED) & short, PRECISION_LIMIT, result.status)


def _of_lost_chances(model: ModelArrays, risk: Array, value: Array, q: Array) -> Array:
    """How far each Q would move if the chances that underflowed all led to the extreme outcome."""
    sign, discount = jnp.sign(risk), per_entry(model.discount, q)

    def extreme(values: Array) -> Array:
        signed = jnp.where(jnp.isfinite(values), sign[..., 0] * values, 0)
        return per_entry(signed.min((-2, -1)), q)

    ahead = extreme(value)
    ahead = ahead if model.final_value is None else jnp.minimum(ahead, extreme(model.final_value))
    gap = sign * (q - model.rewards) - discount * ahead
    if isinstance(model.outcomes, Outcomes):
        gap -= (sign[..., None] * model.outcomes.rewards).min(-1)
    narrow = model.roundoff >= precision(np.dtype(np.float32)).roundoff
    tiny = jnp.where(narrow, np.finfo(np.float32).tiny, np.finfo(q.dtype).tiny)
    log_share = per_entry(jnp.log(value.shape[-1] * tiny), q) + jnp.abs(risk) * gap / discount
    counts = per_entry(model.underflow, q) & (log_share > math.log(precision(q.dtype).roundoff))
    moved = jnp.minimum(gap, jax.nn.softplus(log_share) * discount / jnp.abs(risk))
    return jnp.where(counts, moved, 0)
