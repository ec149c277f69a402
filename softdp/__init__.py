"""Certified, batched soft and hard Bellman solving in JAX."""
