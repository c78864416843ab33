"""Attention on CPUs, as LLVM IR: the backends, and in `kernels` the code that they run."""
