"""Pallas kernels, for Hopper GPUs and for TPUs."""
