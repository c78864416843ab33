"""The host code of the kernels. It imports no framework and reads only shapes and dtypes, so any launcher runs it."""
