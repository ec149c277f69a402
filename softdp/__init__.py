"""Certified, batched soft and hard Bellman solving in JAX."""

from softdp._checks import TooLargeError
from softdp._formats.operator import Operator
from softdp._formats.sparse import Sparse
from softdp._mdp import MDP
from softdp._solution import ConvergenceError, Solution, Status
from softdp._solve import solve
