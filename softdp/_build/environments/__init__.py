"""Models from JAX environments, which are explored state by state."""
