"""The expression graph and the passes over it."""
