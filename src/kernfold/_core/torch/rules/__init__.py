"""The rule for each of JAX's primitives. Importing a module registers its rules."""

from kernfold._core.torch.rules import control, elementwise, indexing, reductions, shapes

__all__ = ["control", "elementwise", "indexing", "reductions", "shapes"]
