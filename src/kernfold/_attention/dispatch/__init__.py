"""The backends of each operation, and the JAX primitive of dense attention."""
