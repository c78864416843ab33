"""Plain `jax.numpy`, for any device that JAX has."""
