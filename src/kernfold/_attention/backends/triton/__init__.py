"""Triton kernels, for NVIDIA GPUs from Ampere on. The modules here are the backends for JAX, round `launches`."""
