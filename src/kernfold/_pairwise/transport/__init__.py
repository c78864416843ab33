"""Entropic optimal transport by Sinkhorn's algorithm, for any cost that is a formula."""
