"""The backends of each operation, and how they are checked."""
