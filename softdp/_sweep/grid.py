"""A sweep's grid holds its axes, builds the model at each point, and lays out the result."""

import functools
import inspect
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from softdp._core.arrays import as_array, is_traced
from softdp._core.checks import Checks
from softdp._core.status import Status
from softdp._model.construction import DISCOUNTS, with_arrays
from softdp._model.mdp import MDP, arrays_of, refuse_sharded
from softdp._regularisers.base import Regulariser
from softdp._regularisers.shannon import SHANNON

SHARDED = "It spreads its lanes over the devices itself; pass a batch of alpha to solve instead."
PENDING = -1  # the status of a lane that has not been solved yet
TABLES = ("q", "policy")  # the fields that have an entry for each state and action
RETURNS = ("start_return", "start_entropy")
FIELDS = {"q": ("q",), "policy": ("policy",), "returns": RETURNS}  # and the variables of each
TITLES = {
    "value": "value",
    "q": "action value",
    "policy": "probability of the action",
    "start_value": "value of the start distribution",
    "start_return": "expected discounted reward from the start distribution",
    "start_entropy": "expected discounted entropy from the start distribution (nats)",
    "mean_entropy": "mean policy entropy over non-terminal states (nats)",
    "error_bound": "bound on the largest error of the value",
    "iterations": "Bellman backups",
    "status": "why the solver stopped",
}

type Region = tuple[slice, ...]  # one slice for each axis of the grid
type Label = str | float | None
type Axis = ArrayLike | Sequence[Label] | None  # the values of one argument of a model function


def untraced[T](tree: T) -> T:
    """The same pytree, unless a JAX transformation is tracing it."""
    if is_traced(tree):
        raise TypeError(
            "sweep is not differentiable or traceable, so it cannot run under grad, jit or vmap. "
            "Use softdp.solve there, which takes arrays of temperatures and batches of models."
        )
    return tree


def variable_names(fields: Iterable[str]) -> list[str]:
    """The variables of a result that has these fields."""
    absent = {name for field in set(FIELDS) - set(fields) for name in FIELDS[field]}
    return [name for name in TITLES if name not in absent]


class Variable(NamedTuple):
    dims: tuple[str, ...]
    shape: tuple[int, ...]
    dtype: np.dtype
    fill: float
    attrs: dict[str, Any]


class Grid:
    """The axes are α, the discount, the risk, then the model's arguments. A scalar is one point.

    Temperatures that are out of order are held sorted, because neighbours are cheap to solve
    together; `selection` leads back to the axes as they were given.
    """

    def __init__(
        self,
        model: MDP | Callable[..., MDP],
        alpha: ArrayLike,
        discount: ArrayLike | None,
        fields: Iterable[str],
        axes: dict[str, Axis],
        regulariser: Regulariser = SHANNON,
        risk: ArrayLike | None = None,
    ) -> None:
        fields = {fields} if isinstance(fields, str) else set(fields)
        if unknown := fields - {*FIELDS, *variable_names(())}:
            raise ValueError(f"fields may hold 'q', 'policy' and 'returns', got {sorted(unknown)}")
        self.fields = tuple(name for name in FIELDS if name in fields)
        self.tables = tuple(name for name in TABLES if name in fields)
        parts = {*variable_names(self.fields), *TABLES, "state", "action", "time"}
        if taken := set(axes) & parts:
            raise ValueError(f"{min(taken)!r} names a part of the result; rename that argument")
        self._function, axes = _as_function(model, axes)
        self._arguments = {name: _scalars(name, values) for name, values in axes.items()}
        self.sweeps_discount, self.regulariser = discount is not None, regulariser
        if risk is not None and "returns" in fields:
            raise ValueError(
                "fields cannot hold 'returns' with risk, under which a value is no sum"
            )
        if risk is not None and "risk" in inspect.signature(self._function).parameters:
            raise ValueError(
                "risk is an argument of sweep itself; rename that of the model function"
            )
        alphas = _numbers("alpha", alpha)
        if discount is not None:
            discounts = _numbers("discount", discount)
            Checks().within("discount", discounts, 0, 1, "in [0, 1]", 0)
        self.first = self._build((0,) * len(axes))
        self._last = (0,) * len(axes), self.first
        Checks().alpha(alphas, self.first.dtype)
        if discount is not None and "discount" in inspect.signature(self._function).parameters:
            self._require_plain_discount(discounts)

        given = {"alpha": alpha, "discount": discount, "risk": risk, **axes}
        self.selection: dict[str, int | np.ndarray] = {
            name: 0 for name, x in given.items() if np.array(x, object).ndim == 0
        }
        steps = np.diff(alphas)
        if (steps > 0).any() and (steps < 0).any():
            order = np.argsort(alphas, kind="stable")
            alphas, self.selection["alpha"] = alphas[order], np.argsort(order)
        self.axes = {"alpha": alphas} | ({} if discount is None else {"discount": discounts})
        self.axes |= {} if risk is None else {"risk": _numbers("risk", risk)}
        self.rank = len(self.axes)  # the axes along which lanes share a model
        self.axes |= {name: _labels(values) for name, values in self._arguments.items()}
        self.selection = {name: x for name, x in self.selection.items() if name in self.axes}
        self.shape = tuple(map(len, self.axes.values()))

    def _require_plain_discount(self, discounts: np.ndarray) -> None:
        """Refuse a function whose model depends on `discount` in more than its discount."""
        own = np.max(np.asarray(arrays_of(self.first).discount))
        farthest = discounts[np.abs(discounts - own).argmax()].item()
        other = self._build((0,) * len(self._arguments), discount=farthest)
        ours, theirs = (
            jax.tree.leaves(with_arrays(arrays_of(mdp), **dict.fromkeys(DISCOUNTS)))
            for mdp in (self.first, other)
        )
        same = functools.partial(np.array_equal, equal_nan=True)
        if len(ours) != len(theirs) or not all(map(same, ours, theirs)):
            raise ValueError(
                "sweep's discount only replaces that of the finished model, but the model function "
                "uses its own for more than that. Rename the function's argument, for instance to "
                "gamma, and sweep over that."
            )

    def _build(self, point: tuple[int, ...], **further: float) -> MDP:
        arguments = further | {
            name: values[i]
            for (name, values), i in zip(self._arguments.items(), point, strict=True)
        }
        try:
            mdp = self._function(**arguments)
        except Exception as error:
            error.add_note(f"while building the model for {arguments}")
            raise
        if not isinstance(mdp, MDP):
            raise TypeError(f"the model function must return an MDP, got {type(mdp).__name__}")
        refuse_sharded(mdp, "sweep", SHARDED)
        untraced(mdp)  # the function may close over a tracer
        if mdp.batch_shape:
            raise ValueError(f"the model function must return one model, not a batch: got {mdp}")
        if any(point) and _outline(mdp) != _outline(self.first):
            raise ValueError(
                "every model of a sweep needs the same states, actions, horizon and precision, "
                f"but {arguments} gives {mdp} and the first point {self.first}"
            )
        return mdp

    def points(self) -> Iterator[tuple[int, ...]]:
        """The index of each model along the model's own axes."""
        return np.ndindex(self.shape[self.rank :])

    def model(self, point: tuple[int, ...]) -> MDP:
        """The model at a point. The last one is kept, since its chunks follow one another."""
        if point != self._last[0]:
            self._last = point, self._build(point) if any(point) else self.first
        return self._last[1]

    def regions(self, chunk: tuple[int, ...]) -> Iterator[Region]:
        """All chunks, model by model."""
        starts = [range(0, size, step) for size, step in zip(self.shape, chunk, strict=True)]
        for point in itertools.product(*starts[self.rank :]):
            for first in itertools.product(*starts[: self.rank]):
                ends = np.minimum(np.add(first + point, chunk), self.shape).tolist()
                yield tuple(map(slice, first + point, ends))

    def coords(self) -> dict[str, np.ndarray]:
        mdp, coords = self.first, dict(self.axes)
        if mdp.horizon is not None:
            coords["time"] = np.arange(mdp.horizon)
        coords["state"] = _labels(mdp.state_names or np.arange(mdp.num_states))
        if self.tables:
            coords["action"] = _labels(mdp.action_names or np.arange(mdp.num_actions))
        return coords

    def variables(self) -> dict[str, Variable]:
        """In the order of writing: `status` comes last, so that it marks a finished chunk."""
        sizes = {name: len(labels) for name, labels in self.coords().items()}
        states = ("state",) if self.first.horizon is None else ("time", "state")

        def variable(
            name: str, core: tuple[str, ...] = (), dtype: DTypeLike | None = None
        ) -> Variable:
            dims = (*self.axes, *core)
            attrs: dict[str, Any] = {"long_name": TITLES[name]}
            if self.regulariser != SHANNON:
                attrs["long_name"] = TITLES[name].replace("nats", type(self.regulariser).__name__)
            if name == "status":
                attrs["flag_values"] = [PENDING, *map(int, Status)]
                attrs["flag_meanings"] = " ".join(["PENDING", *Status.__members__])
            shape = tuple(sizes[dim] for dim in dims)
            fill = np.nan if dtype is None else PENDING
            return Variable(dims, shape, np.dtype(dtype or self.first.dtype), fill, attrs)

        return {
            "value": variable("value", states),
            **{name: variable(name, (*states, "action")) for name in self.tables},
            **{name: variable(name) for name in RETURNS if "returns" in self.fields},
            **{name: variable(name) for name in ("start_value", "mean_entropy", "error_bound")},
            **{name: variable(name, dtype=np.int32) for name in ("iterations", "status")},
        }

    def nbytes(self) -> int:
        return sum(math.prod(x.shape) * x.dtype.itemsize for x in self.variables().values())


def _as_function(
    model: MDP | Callable[..., MDP], axes: dict[str, Axis]
) -> tuple[Callable[..., MDP], dict[str, Axis]]:
    """An `MDP` is a function of its batch axes, which are named `batch_0` and so on."""
    if not isinstance(model, MDP):
        if not callable(model):
            raise TypeError(f"model must be an MDP or a function, got {type(model).__name__}")
        return model, axes
    if axes:
        raise ValueError(f"to sweep {', '.join(axes)}, the model must be a function, not an MDP")

    refuse_sharded(model, "sweep", SHARDED)

    def member(**index: int) -> MDP:
        def part(x: jax.Array) -> jax.Array:
            return x[tuple(min(i, n - 1) for i, n in zip(index.values(), x.shape, strict=False))]

        return jax.tree.map(part, model) if index else model

    return member, {f"batch_{axis}": range(n) for axis, n in enumerate(model.batch_shape)}


def _outline(mdp: MDP) -> tuple:
    sizes = mdp.num_states, mdp.num_actions, mdp.horizon
    return *sizes, mdp.dtype, mdp.state_names, mdp.action_names


def _axis(name: str, values: np.ndarray) -> np.ndarray:
    if values.ndim > 1 or values.size == 0:
        raise ValueError(f"{name} must be a scalar or a non-empty list, got shape {values.shape}")
    return values.ravel()


def _numbers(name: str, values: ArrayLike) -> np.ndarray:
    return _axis(name, np.array(as_array(name, values), np.float64))


def _scalars(name: str, values: Axis) -> list[Label]:
    items = [
        x.item() if getattr(x, "shape", None) == () else x
        for x in _axis(name, np.array(values, object))
    ]
    if not all(isinstance(x, str | int | float | None) for x in items):
        raise ValueError(f"{name} must hold numbers or strings; bind other arguments with partial")
    return items


def _labels(values: Sequence[Label] | np.ndarray) -> np.ndarray:
    """Numbers as they are, and anything else as text."""
    labels = np.asarray(values)
    return labels if labels.dtype.kind in "biuf" else np.array([str(x) for x in values], object)
