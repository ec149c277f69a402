"""This folder holds the one linear solver, for (I − γP_π)x = b and its transpose."""
