"""KL projection of exp(Q/α) onto a family: search for modes, fit, then measure the fit."""

from softdp._projection.families import Gaussian, GaussianMixture, Uniform
from softdp._projection.projection import project

__all__ = ["Gaussian", "GaussianMixture", "Uniform", "project"]
