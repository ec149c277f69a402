"""A model is brought into the form that entropic risk needs: rows that list every outcome."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from numpy.typing import ArrayLike

from softdp._core.arrays import AnyArray, as_array, is_traced, to_device
from softdp._core.checks import Checks
from softdp._expectations.entropic import OWN_ROUNDINGS, SPAN_FACTOR
from softdp._model.arrays import ModelArrays
from softdp._model.mdp import MDP, arrays_of, from_model_arrays
from softdp._model.validation import require_discount
from softdp._transitions.dense import Dense
from softdp._transitions.operator import Operator
from softdp._transitions.outcomes import Averaged, Outcomes
from softdp._transitions.rows import roundings
from softdp._transitions.sharded import Sharded
from softdp._transitions.sparse import Sparse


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
    (states, actions), rewards, paid = model.rewards.shape[-2:], model.rewards, None
    if isinstance(table := model.outcomes, Outcomes):
        successors, probs, paid = table.next_states, table.probs, table.rewards
        rewards = jnp.where(rewards > -jnp.inf, 0, rewards)
        count = roundings((probs > 0).sum(-1).max((-2, -1))).astype(rewards.dtype)
        if model.terminal is not None:
            paid = jnp.where(model.terminal[..., None, None], 0, paid)
        if model.exit_prob is not None and successors is None and probs.shape[-1] == states:
            probs, paid = grown((probs, paid), -1, 0.0)
    else:
        successors, probs, count = _with_endings(model)
    if model.exit_prob is not None:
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
        roundings=SPAN_FACTOR * jnp.asarray(count) + OWN_ROUNDINGS,
        criteria=("discounted",),
    )


def _with_endings(model: ModelArrays) -> tuple[AnyArray | None, AnyArray, AnyArray]:
    """A plain table's successors and probabilities, with any ending last, and their roundings."""
    table, exits = model.kernel, model.exit_prob
    assert isinstance(table, Dense | Sparse)
    successors = table.next_states if isinstance(table, Sparse) else None
    if exits is None:
        return successors, table.probs, model.roundings
    # An empty row stays empty, and with a factor of 1 it keeps its derivative.
    onward = table.probs * jnp.where(table.probs.any(-1), 1 - exits, 1)[..., None]
    ending = jnp.broadcast_to(exits[..., None], (*onward.shape[:-1], 1))
    # 1 − exit_prob has fewer digits than `exit_prob`, and a tilt may put all weight on it.
    lost_digits = 1 / lax.stop_gradient(jnp.where(exits < 1, 1 - exits, 1)).min((-2, -1))
    successors = grown(successors, -1, model.rewards.shape[-2])
    return successors, jnp.concatenate([onward, ending], -1), model.roundings + lost_digits


def grown[T](x: T, axis: int, fill: float) -> T:
    """An array with one more entry on an axis, or None."""

    def pad(x: Array) -> Array:
        widths = [(0, int(i == axis % x.ndim)) for i in range(x.ndim)]
        return jnp.pad(x, widths, constant_values=np.asarray(fill, x.dtype))

    return jax.tree.map(pad, x)
