"""What Mosaic GPU kernels for Hopper are built from."""
