"""The writers of the kernels. No length enters their text."""
