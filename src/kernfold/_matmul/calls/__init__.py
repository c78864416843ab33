"""The public calls, which check their arguments and build a problem."""
