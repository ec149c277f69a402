"""Certified, batched soft and hard Bellman solving in JAX."""

import importlib
from typing import TYPE_CHECKING, Any

from softdp._average import AverageSolution, solve_average
from softdp._checks import TooLargeError
from softdp._convert import from_arrays, from_gymnasium
from softdp._evaluate import Evaluation, Order, compare, evaluate, occupancy
from softdp._events import TupleSpace, from_events
from softdp._formats.operator import Operator
from softdp._formats.sparse import Sparse
from softdp._formats.structured import post_decision, with_exogenous
from softdp._mdp import MDP
from softdp._simulate import Trajectory, simulate
from softdp._solution import ConvergenceError, Solution, Status
from softdp._solve import solve
from softdp._stack import stack
from softdp._steps import backup, q_values, soft_policy, soft_value
from softdp._tune import Tuned, tune_alpha

if TYPE_CHECKING:
    from softdp import continuous, irl, plot, problems
    from softdp._files import load, save
    from softdp._projection import Gaussian, GaussianMixture, Uniform, project
    from softdp._sweep import sweep

__version__ = "0.1.0"

# Imported on first use, because optax, xarray, pandas and matplotlib take seconds to load.
_LAZY = {
    "Gaussian": "_projection",
    "GaussianMixture": "_projection",
    "Uniform": "_projection",
    "project": "_projection",
    "load": "_files",
    "save": "_files",
    "sweep": "_sweep",
}
_SUBMODULES = ("continuous", "irl", "plot", "problems")

__all__ = [
    "MDP",
    "AverageSolution",
    "ConvergenceError",
    "Evaluation",
    "Gaussian",
    "GaussianMixture",
    "Operator",
    "Order",
    "Solution",
    "Sparse",
    "Status",
    "TooLargeError",
    "Trajectory",
    "Tuned",
    "TupleSpace",
    "Uniform",
    "backup",
    "compare",
    "continuous",
    "evaluate",
    "from_arrays",
    "from_events",
    "from_gymnasium",
    "irl",
    "load",
    "occupancy",
    "plot",
    "post_decision",
    "problems",
    "project",
    "q_values",
    "save",
    "simulate",
    "soft_policy",
    "soft_value",
    "solve",
    "solve_average",
    "stack",
    "sweep",
    "tune_alpha",
    "with_exogenous",
]


def __getattr__(name: str) -> Any:
    if name in _SUBMODULES:
        return importlib.import_module(f"softdp.{name}")
    if name in _LAZY:
        return getattr(importlib.import_module(f"softdp.{_LAZY[name]}"), name)
    raise AttributeError(f"module 'softdp' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
