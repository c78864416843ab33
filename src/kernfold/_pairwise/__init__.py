"""Reductions of a formula over all pairs, and linear solves with its matrix."""
