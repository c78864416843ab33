"""Formulas as matrices: products, and solves by conjugate gradients."""
