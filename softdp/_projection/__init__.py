"""`project` finds the modes of exp(Q/α), fits a family to it in KL, and measures the fit."""

from softdp._projection.families import Gaussian, GaussianMixture, Uniform
from softdp._projection.projection import project

__all__ = ["Gaussian", "GaussianMixture", "Uniform", "project"]
