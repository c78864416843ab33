"""Grouped, quantized and collective matrix products, and losses over a vocabulary."""
