"""The stored form of a model, and the validation that leads to it."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from softdp._arrays import (
    Array,
    concrete,
    namespace,
    pad_rank,
    record,
    repair,
    static,
    to_device,
    widen,
)
from softdp._batch import batch_of, raise_rank
from softdp._checks import Checks, row_tolerance, rows_with
from softdp._formats.base import Format, Rows


@record
class Parts:
    """A model as stored. Every leaf has all the batch axes, of length one where it is shared.

    A terminal state is stored as an ordinary one whose only action pays nothing and exits.
    """

    kernel: Format  # each row sums to 1: the successor, given that the episode goes on
    rewards: Array  # [S, A]; −inf exactly where the action is forbidden
    discount: Array
    complement: Array  # 1 − γ, taken before any cast
    roundings: Array  # see `Rows`
    valid: Array
    exit_prob: Array | None  # [S, A]
    terminal: Array | None  # [S]
    log_weights: Array | None  # [S, A]
    initial: Array | None  # [S]
    final_value: Array | None  # [S]
    horizon: int | None = static()


def _where(condition: Array, x: Any, y: Any) -> Array:
    return namespace(condition, x, y).where(condition, x, y)


def checked_discounts(checks: Checks, discount: Array, dtype: np.dtype) -> tuple[Array, Array]:
    wide = discount.dtype if discount.dtype == np.float64 else dtype
    discount = checks.within("discount", widen(discount, wide), 0, 1, "in [0, 1]", 0)
    return discount, 1 - discount


def checked_rewards(
    checks: Checks, rewards: Array, allowed: Array, terminal: Array | None, dtype: np.dtype
) -> Array:
    """Stored rewards, given which actions the other arguments allow."""
    rewards = widen(rewards, dtype)
    allowed = allowed & (rewards != -np.inf)
    if terminal is not None:
        allowed = allowed & ~terminal[..., None]
    bad = allowed & ~(abs(rewards) <= np.finfo(dtype).max)
    problem = f"is {{}}; a reward must be finite in {dtype}, or -inf to forbid the action"
    checks.refuse("rewards", bad, rewards, problem, 2)
    stuck = ~allowed.any(-1)
    problem = "has no allowed action (see action_mask, action_weights, rewards) and is not terminal"
    checks.refuse("state", stuck if terminal is None else stuck & ~terminal, stuck, problem, 1)
    stand_in = stuck[..., None] & (np.arange(rewards.shape[-1]) == 0)
    return _where(allowed, repair(rewards, bad, 0.0), _where(stand_in, 0.0, -np.inf))


def _exits(checks: Checks, rows: Rows, given: Array | None, live: Array) -> Array | None:
    """Check the rows that are in use, and give the chance of ending in each."""
    for name, bad, values, problem in rows.faults:
        broken = rows_with(bad) & live
        if (known := concrete(broken)) is None:
            checks.refuse(name, broken, values, problem, 2)
        elif known.any():
            checks.refuse(name, bad & live[..., None], values, problem, 3)
    slack = row_tolerance(rows.terms)[..., None, None]
    target, exits = "1", None
    if given is not None:
        bad = live & ~((given >= -slack) & (given <= 1 + slack))
        checks.refuse("exit_prob", bad, given, "is {}; it must be in [0, 1]", 2)
        target, exits = "1 - exit_prob", _where(given >= 0, _where(given > 1, 1.0, given), 0.0)
    bad = live & ~(abs(rows.mass - 1 + (0 if exits is None else exits)) <= slack)
    checks.refuse("transitions", bad, rows.mass, f"sums to {{}}, not {target}", 2)
    return None if exits is None else _where(rows.mass > 0, exits, 1.0)


def validated(
    transitions: Format, arrays: dict[str, Array], dtype: np.dtype, horizon: int | None
) -> Parts:
    checks = Checks()
    discount, complement = checked_discounts(checks, arrays["discount"], dtype)
    terminal = log_weights = initial = final_value = None
    allowed: Array = np.True_
    if "action_mask" in arrays:
        allowed = checks.flags("action_mask", arrays["action_mask"], 2)
    if "terminal" in arrays:
        terminal = checks.flags("terminal", arrays["terminal"], 1)
        allowed = allowed & ~terminal[..., None]
    if "action_weights" in arrays:
        weights = widen(arrays["action_weights"], dtype)
        bad = allowed & ~((weights >= 0) & (weights < np.inf))
        checks.refuse("action_weights", bad, weights, "is {}; it must be finite and >= 0", 2)
        weights = repair(weights, bad, 1.0)
        allowed = allowed & (weights > 0)
        log_weights = namespace(weights, allowed).log(_where(allowed, weights, 1.0))
    rewards = checked_rewards(checks, arrays["rewards"], allowed, terminal, dtype)

    kernel, rows = transitions.normalised(rewards.shape[-2], rewards.shape[-1], dtype)
    exits = widen(arrays["exit_prob"], dtype) if "exit_prob" in arrays else None
    exits = _exits(checks, rows, exits, allowed & (arrays["rewards"] != -np.inf))
    if terminal is not None:
        exits = _where(
            terminal[..., None], 1.0, np.zeros(rewards.shape[-1]) if exits is None else exits
        )
    if "initial" in arrays:
        initial = checks.distribution("initial", widen(arrays["initial"], dtype), 1)
    if "final_value" in arrays:
        final_value = arrays["final_value"]
        final_value = final_value if terminal is None else _where(terminal, 0, final_value)
        final_value = checks.finite("final_value", final_value, dtype, 1)

    parts = Parts(
        kernel, rewards, discount, complement, rows.roundings * 1.0, checks.valid,
        exits, terminal, log_weights, initial, final_value, horizon,
    )  # fmt: skip
    return jax.tree.map(lambda x: _cast(x, dtype), parts)


def _cast(x: Array, dtype: np.dtype) -> Array:
    return x.astype(dtype, copy=False) if jnp.issubdtype(x.dtype, jnp.floating) else x


_CORE_AXES = {
    "rewards": 2, "exit_prob": 2, "log_weights": 2, "terminal": 1, "initial": 1, "final_value": 1,
    "discount": 0, "complement": 0, "roundings": 0, "valid": 0,
}  # fmt: skip


def on_device(parts: Parts, rank: int, kernel_rank: int) -> Parts:
    """Give every leaf `rank` batch axes, and put it on the device."""
    padded = {
        name: pad_rank(x, rank + core)
        for name, core in _CORE_AXES.items()
        if (x := getattr(parts, name)) is not None
    }
    kernel = raise_rank(parts.kernel, rank - kernel_rank)
    # So that `jax.vmap` can map a batch that was built with one discount.
    lanes = np.broadcast_shapes(batch_of(kernel, rank), padded["rewards"].shape[:rank])
    for name in (name for name, core in _CORE_AXES.items() if core == 0):
        x = padded[name]
        padded[name] = namespace(x).broadcast_to(x, np.broadcast_shapes(x.shape, lanes))
    return jax.tree.map(to_device, dataclasses.replace(parts, kernel=kernel, **padded))
