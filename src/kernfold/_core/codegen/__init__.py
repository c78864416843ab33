"""Printing the graph as C, LLVM IR or Triton, and evaluating it on JAX arrays."""
