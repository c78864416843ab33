"""A package for each backend, and beside them what they share."""
