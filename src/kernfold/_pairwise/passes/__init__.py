"""The passes over the graph that only formulas need."""
