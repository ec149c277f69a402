"""Continuous states and actions on boxes, where V = α log ∫ exp(Q/α) du."""

from softdp.continuous._grid import Grid, Normal
from softdp.continuous._iteration import ProjectedSolution, projected_policy_iteration
from softdp.continuous._model import Model, discretise
from softdp.continuous._solution import (
    CoarseActionsWarning,
    Solution,
    discretisation_error,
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
