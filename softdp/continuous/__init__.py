"""This package solves V = α log ∫ exp(Q/α) du on a box of states, or its sum over actions."""

from softdp.continuous._error import discretisation_error
from softdp.continuous._grid import Grid, Normal
from softdp.continuous._iteration import ProjectedSolution, projected_policy_iteration
from softdp.continuous._model import Model, discretise
from softdp.continuous._solution import (
    CoarseActionsWarning,
    Solution,
    solve,
)

__all__ = [
    "CoarseActionsWarning",
    "Grid",
    "Model",
    "Normal",
    "ProjectedSolution",
    "Solution",
    "discretisation_error",
    "discretise",
    "projected_policy_iteration",
    "solve",
]
