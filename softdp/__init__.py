"""softdp solves soft and hard Bellman equations in JAX, in batches and with certified errors."""

import importlib
from typing import TYPE_CHECKING, Any

from softdp._api.average import AverageSolution, solve_average
from softdp._api.constrained import ConstrainedSolution, solve_constrained
from softdp._api.evaluate import Evaluation, Order, compare, evaluate
from softdp._api.occupancy import occupancy
from softdp._api.simulate import Trajectory, simulate
from softdp._api.solve import solve
from softdp._api.steps import backup, q_values, soft_policy, soft_value
from softdp._api.successors import SuccessorFeatures, successor_features
from softdp._api.tune import Tuned, tune_alpha
from softdp._build.arrays import from_arrays
from softdp._build.environments.build import from_env
from softdp._build.environments.gymnax import from_gymnax
from softdp._build.environments.result import Explored
from softdp._build.events import TupleSpace, from_events
from softdp._build.gymnasium import from_gymnasium
from softdp._build.shard import shard
from softdp._build.structured import post_decision, with_exogenous
from softdp._core.markers import PerState, PerStep
from softdp._core.memory import TooLargeError
from softdp._core.status import ConvergenceError, Status
from softdp._core.version import __version__ as __version__
from softdp._model.mdp import MDP
from softdp._model.results import Solution
from softdp._model.stack import stack
from softdp._regularisers.base import Regulariser
from softdp._regularisers.shannon import Shannon
from softdp._regularisers.tsallis import Tsallis
from softdp._transitions.operator import Operator
from softdp._transitions.sparse import Sparse

if TYPE_CHECKING:
    from softdp import continuous, irl, plot, problems
    from softdp._io import load, save
    from softdp._projection import Gaussian, GaussianMixture, Uniform, project
    from softdp._sweep import sweep


# Imported on first use, because optax, xarray, pandas and matplotlib take seconds to load.
_LAZY = {
    "Gaussian": "_projection",
    "GaussianMixture": "_projection",
    "Uniform": "_projection",
    "project": "_projection",
    "load": "_io",
    "save": "_io",
    "sweep": "_sweep",
}
_SUBMODULES = ("continuous", "irl", "plot", "problems")

__all__ = [
    "MDP",
    "AverageSolution",
    "ConstrainedSolution",
    "ConvergenceError",
    "Evaluation",
    "Explored",
    "Gaussian",
    "GaussianMixture",
    "Operator",
    "Order",
    "PerState",
    "PerStep",
    "Regulariser",
    "Shannon",
    "Solution",
    "Sparse",
    "Status",
    "SuccessorFeatures",
    "TooLargeError",
    "Trajectory",
    "Tsallis",
    "Tuned",
    "TupleSpace",
    "Uniform",
    "backup",
    "compare",
    "continuous",
    "evaluate",
    "from_arrays",
    "from_env",
    "from_events",
    "from_gymnasium",
    "from_gymnax",
    "irl",
    "load",
    "occupancy",
    "plot",
    "post_decision",
    "problems",
    "project",
    "q_values",
    "save",
    "shard",
    "simulate",
    "soft_policy",
    "soft_value",
    "solve",
    "solve_average",
    "solve_constrained",
    "stack",
    "successor_features",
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
