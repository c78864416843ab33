"""Formulas as matrix-free operators: products, and solves by CG and MINRES."""
