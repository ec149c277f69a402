"""These functions build standard models. Every argument but a key has a default."""

from softdp.problems._inventory import inventory
from softdp.problems._standard import MOVES as MOVES
from softdp.problems._standard import ROOMS as ROOMS
from softdp.problems._standard import forest, gambler, garnet, gridworld, replacement, savings
from softdp.problems._standard import grid_cells as grid_cells

__all__ = ["forest", "gambler", "garnet", "gridworld", "inventory", "replacement", "savings"]
