"""Import this before `torch.export.load` reads a program that uses kernfold. It registers kernfold's operator."""

from kernfold._pairwise.frameworks import torch_operator as _torch_operator  # noqa: F401

__all__: list[str] = []
