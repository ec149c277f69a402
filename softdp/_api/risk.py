"""A model is brought into the form that entropic risk needs: rows that list every outcome."""

import dataclasses
import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from numpy.typing import ArrayLike

from softdp._backend.batching import raise_rank
from softdp._core.arrays import AnyArray, as_array, is_traced, to_device
from softdp._core.checks import Checks
from softdp._core.precision import precision
from softdp._core.status import CONVERGED, PRECISION_LIMIT
from softdp._expectations.entropic import OWN_ROUNDINGS, SPAN_FACTOR
from softdp._model.arrays import ModelArrays
from softdp._model.mdp import MDP, arrays_of, from_model_arrays
from softdp._model.validation import require_discount
from softdp._solvers.task import Result
from softdp._transitions.dense import Dense
from softdp._transitions.operator import Operator
from softdp._transitions.outcomes import Averaged, Outcomes
from softdp._transitions.sharded import Sharded
from softdp._transitions.sparse import Sparse

TABLE_SHARE = 1 / 8  # of `tol`, which is left for the rounding of the outcomes' rewards


def checked_risk(checks: Checks, mdp: MDP, risk: ArrayLike) -> AnyArray | None:
    """θ, or None if it is the plain number 0."""
    model, risk = arrays_of(mdp), as_array("risk", risk)
    if isinstance(risk, np.ndarray) and risk.shape == () and risk == 0:
        return None
    risk = checks.finite("risk", risk, mdp.dtype, 0).astype(mdp.dtype)
    if isinstance(model.kernel, Operator | Sharded):
        kind = "an Operator" if isinstance(model.kernel, Operator) else "a sharded table"
        raise ValueError(f"risk needs the entries of each row, which {kind} does not give")
    if isinstance(model.outcomes, Averaged):
        raise ValueError(
            "risk needs the reward of each outcome, and this model has only their means: the "
            "outcomes were too many to keep (see max_table_bytes in from_events), or its "
            "transitions were replaced. If the means are what a step pays, "
            "say so with mdp.replace(rewards=mdp.rewards)."
        )
    if model.state_discount is not None:
        raise ValueError("risk cannot be combined with a PerState discount")
    require_discount(checks, model, "risk")
    return risk


def as_solved(mdp: MDP, risky: bool) -> MDP:
    """The model without its outcomes, or under risk with a table that is not compressed."""
    model = arrays_of(mdp)
    if not risky and model.outcomes is not None:
        return from_model_arrays(dataclasses.replace(model, outcomes=None), mdp._names)
    if not risky or model.outcomes is not None or isinstance(model.kernel, Dense | Sparse):
        return mdp
    if is_traced(model.kernel) or model.discount.ndim:
        raise ValueError(
            "risk needs a dense or Sparse table, and this compressed one is traced or batched. "
            "Solve one such model outside jit, or build it from softdp.Sparse."
        )
    with jax.ensure_compile_time_eval():
        table = jax.tree.map(to_device, model.kernel.tabulated())
    return from_model_arrays(dataclasses.replace(model, kernel=table), mdp._names)


def with_outcomes(model: ModelArrays) -> ModelArrays:
    """The model whose table lists every outcome. An ending is a move to one more, terminal state.

    If its outcomes have rewards of their own, those of its pairs only say what is forbidden.
    """
    (states, actions), exits = model.rewards.shape[-2:], model.exit_prob
    roundings, rewards, paid = SPAN_FACTOR * model.roundings + OWN_ROUNDINGS, model.rewards, None
    if isinstance(model.outcomes, Outcomes):
        successors, probs, paid = (
            model.outcomes.next_states,
            model.outcomes.probs,
            model.outcomes.rewards,
        )
        roundings = jnp.maximum(
            roundings, SPAN_FACTOR * 2 * ((probs > 0).sum(-1).max((-2, -1)) + 1) + OWN_ROUNDINGS
        ).astype(rewards.dtype)
        rewards = jnp.where(rewards > -jnp.inf, 0, rewards)
        paid = (
            paid if model.terminal is None else jnp.where(model.terminal[..., None, None], 0, paid)
        )
        if exits is not None and successors is None and probs.shape[-1] == states:
            probs, paid = grown((probs, paid), -1, 0.0)
    else:
        assert isinstance(model.kernel, Dense | Sparse)
        successors, probs = getattr(model.kernel, "next_states", None), model.kernel.probs
        if exits is not None:
            # An empty row stays empty, and with a factor of 1 it keeps its derivative.
            probs = probs * jnp.where(probs.any(-1), 1 - exits, 1)[..., None]
            ending = jnp.broadcast_to(exits[..., None], (*probs.shape[:-1], 1))
            successors, probs = grown(successors, -1, states), jnp.concatenate([probs, ending], -1)
            # 1 − exit_prob has fewer digits than `exit_prob`, and a tilt may put all weight on it.
            onward = lax.stop_gradient(jnp.where(exits < 1, 1 - exits, 1))
            roundings += SPAN_FACTOR / onward.min((-2, -1))
    if exits is not None:
        successors, probs, paid = grown((successors, probs, paid), -3, 0)
        last = np.where(np.arange(actions) == 0, 0, -np.inf)
        rewards = grown(rewards, -2, 0.0).at[..., -1, :].set(last)
        none = jnp.zeros((1,) * model.discount.ndim + (states,), bool)
        terminal = grown(none if model.terminal is None else model.terminal, -1, True)
        model = dataclasses.replace(
            model,
            exit_prob=terminal[..., None] * jnp.ones(actions, rewards.dtype),
            terminal=terminal,
            log_weights=grown(model.log_weights, -2, 0.0),
            initial=None,
            final_value=grown(model.final_value, -1, 0.0),
            terminal_value=grown(model.terminal_value, -1, 0.0),
        )
    return dataclasses.replace(
        model,
        kernel=Dense(probs) if successors is None else Sparse(successors, probs),
        rewards=rewards,
        outcomes=None if paid is None else Outcomes(successors, probs, paid),
        roundings=roundings,
        criteria=("discounted",),
    )


def with_table_errors(
    result: Result, model: ModelArrays, risk: Array, alpha: Array, tol: Array | None
) -> Result:
    """Add to the bound what the casts of a table from `with_outcomes` may have changed.

    The reward of an outcome is rounded even where it cancels that of another. And a chance that
    has underflowed counts after all, if the tilt towards its outcome is steep enough.
    """
    # Every array gets an axis for time, which is the last of the leading ones.
    model = raise_rank(model, risk.ndim - model.rank).with_time()
    value, advantage = result.value, result.advantage
    if model.horizon is None:
        value, advantage = value[..., None, :], advantage[..., None, :, :]
    model, value, advantage, risk, alpha = lax.stop_gradient((model, value, advantage, risk, alpha))
    figures, (states, actions) = precision(value.dtype), advantage.shape[-2:]
    scalars = risk[..., None], alpha[..., None], model.discount, model.roundings * model.roundoff
    risk, alpha, discount, rounding = (x[..., None, None] for x in scalars)
    sign, used = jnp.sign(risk), jnp.isfinite(value)[..., None] & (advantage > -jnp.inf)
    ahead = [value] if model.final_value is None else [value, model.final_value]
    worst = functools.reduce(
        jnp.minimum, (jnp.where(jnp.isfinite(x), sign[..., 0] * x, 0).min((-2, -1)) for x in ahead)
    )
    worst, error = sign * model.rewards + discount * worst[..., None, None, None], 0 * rounding
    if isinstance(model.outcomes, Outcomes):
        worst += (sign[..., None] * model.outcomes.rewards).min(-1)
        error = rounding * jnp.where(
            model.outcomes.probs > 0, jnp.abs(model.outcomes.rewards), 0
        ).max(-1)
    gap = jnp.where(used, sign * (value[..., None] + advantage) - worst, 0)
    narrow = model.roundoff[..., None, None] >= precision(np.dtype(np.float32)).roundoff
    log_tiny = jnp.log(jnp.where(narrow, np.finfo(np.float32).tiny, np.finfo(value.dtype).tiny))
    log_share = math.log(states) + log_tiny + jnp.abs(risk) * gap / discount
    counts = model.underflow[..., None, None] & (log_share > math.log(figures.roundoff))
    lost = jnp.where(
        counts, jnp.minimum(gap, jax.nn.softplus(log_share) * discount / jnp.abs(risk)), 0
    )

    # An error in Q moves the backup only if that Q is near the best, for this α and these weights.
    weights = 0 if model.log_weights is None else jnp.abs(model.log_weights).max(-1, keepdims=True)
    near = jnp.where(
        used, advantage + alpha * (2 * weights + math.log(actions / figures.roundoff)), -jnp.inf
    )
    lifetime = jnp.minimum(1 / model.one_minus_discount.min(-1), model.horizon or jnp.inf)

    def effect(errors: Array) -> Array:
        return lifetime[..., None, None] * jnp.where(near + errors >= 0, errors, 0).max(-1)

    bound = result.error_bound + effect(error + lost).max((-2, -1))
    short = (
        (effect(lost) > figures.promise * jnp.abs(value)).any((-2, -1))
        if tol is None
        else bound > tol
    )
    status = jnp.where((result.status == CONVERGED) & short, PRECISION_LIMIT, result.status)
    return result._replace(error_bound=bound, status=status)


def grown[T](x: T, axis: int, fill: float) -> T:
    """An array with one more entry on an axis, or None."""

    def pad(x: Array) -> Array:
        widths = [(0, int(i == axis % x.ndim)) for i in range(x.ndim)]
        return jnp.pad(x, widths, constant_values=np.asarray(fill, x.dtype))

    return jax.tree.map(pad, x)
