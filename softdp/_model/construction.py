"""A model's arrays are made from the arguments of `MDP`, or from another model's with changes."""

import dataclasses
from typing import Any

import jax
import numpy as np

from softdp._backend.batching import batch_of, raise_rank
from softdp._core.arrays import AnyArray, as_array, float_type, namespace, pad_rank, to_device
from softdp._core.checks import Checks, common_batch, count
from softdp._model.arguments import arguments_of, size_of
from softdp._model.arrays import ModelArrays, criteria_for
from softdp._model.validation import checked_discounts, checked_rewards, validated

CORE_AXES = {
    "rewards": 2, "exit_prob": 2, "log_weights": 2, "terminal": 1, "initial": 1, "final_value": 1,
    "terminal_value": 1, "state_discount": 1, "state_one_minus_discount": 1,
    "discount": 0, "one_minus_discount": 0, "roundings": 0, "roundoff": 0, "valid": 0,
    "underflow": 0,
}  # fmt: skip
DISCOUNTS = ("discount", "one_minus_discount", "state_discount", "state_one_minus_discount")


def built(given: dict[str, Any], horizon: int | None, conditional: bool = False) -> ModelArrays:
    """The model with these arguments. If `conditional`, rows may sum to 1 despite `exit_prob`."""
    horizon = None if horizon is None else count("horizon", horizon)
    if given["final_value"] is not None and horizon is None:
        raise ValueError("final_value needs a horizon")
    if given["terminal_value"] is not None and given["terminal"] is None:
        raise ValueError("terminal_value needs terminal, which says where it is paid")
    pairs = size_of(given["transitions"], given["rewards"])
    transitions, arrays, batches, per_step = arguments_of(given, pairs, horizon, timed=False)
    assert transitions is not None
    dtype = float_type(arrays["rewards"], *transitions.floats())
    conditional |= "exit_prob" in per_step and "transitions" not in per_step
    with np.errstate(invalid="ignore", over="ignore"):
        model = validated(transitions, arrays, dtype, horizon, conditional, bool(per_step))
    rank, timed = len(common_batch(**batches)), bool(per_step)
    padded = {
        name: pad_rank(x, rank + timed + core)
        for name, core in CORE_AXES.items()
        if (x := getattr(model, name)) is not None
    }
    kernel = raise_rank(model.kernel, rank + timed - len(transitions.batch_shape(*pairs)))
    # This lets `lax.map` and `lax.scan` run over a batch that was built with one discount.
    lanes = batch_of((kernel, padded["rewards"]), rank) + (1,) * timed
    for name in (name for name, core in CORE_AXES.items() if core == 0):
        x = padded[name]
        padded[name] = namespace(x).broadcast_to(x, np.broadcast_shapes(x.shape, lanes))
    return jax.tree.map(to_device, dataclasses.replace(model, kernel=kernel, timed=timed, **padded))


def repriced(model: ModelArrays, given: dict[str, Any]) -> ModelArrays:
    """The model with other rewards or another discount. Its rows need no second check."""
    pairs, dtype = model.rewards.shape[-2:], model.rewards.dtype
    _, arrays, batches, per_step = arguments_of(given, pairs, model.horizon, model.timed)
    rank = len(common_batch(mdp=batch_of(model, model.rank), **batches))
    model = model.with_time() if per_step else model
    checks = Checks(model.valid)
    new: dict[str, AnyArray | None] = {}
    if "discount" in batches:
        new |= checked_discounts(checks, arrays, dtype)
        model = dataclasses.replace(
            model,
            criteria=criteria_for(new["one_minus_discount"], model.horizon),  # type: ignore[arg-type]
        )
    if "rewards" in batches:
        allowed = as_array("rewards", model.rewards) > -np.inf
        if model.timed and isinstance(allowed, np.ndarray):  # so that time adds no needless copies
            first = allowed.take([0], model.rank)
            allowed = first if (allowed == first).all() else allowed
        ended = None if model.terminal is None else as_array("terminal", model.terminal)
        new["rewards"] = checked_rewards(checks, arrays["rewards"], allowed, ended, dtype)
        model = dataclasses.replace(model, outcomes=None)
    return with_arrays(raise_rank(model, rank - model.rank), **new, valid=checks.valid)


def with_arrays(model: ModelArrays, **arrays: AnyArray | None) -> ModelArrays:
    """The model with these checked arrays, which may lack some of its batch axes."""

    def placed(name: str, x: AnyArray) -> jax.Array:
        dtype = bool if name in ("valid", "underflow") else model.rewards.dtype
        return to_device(pad_rank(x, model.discount.ndim + CORE_AXES[name]), dtype)

    changes = {name: None if x is None else placed(name, x) for name, x in arrays.items()}
    return dataclasses.replace(model, **changes)  # type: ignore[arg-type]
