"""Frozen descriptions of work, their folds and their derivatives."""
