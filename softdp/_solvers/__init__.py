"""The solvers. Except at their entry points, they work on one block of lanes (see `_batch`)."""
