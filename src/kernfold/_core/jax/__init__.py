"""What operations on JAX arrays share: checks of arguments, meshes, derivatives and fallbacks."""
