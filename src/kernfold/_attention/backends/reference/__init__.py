"""The definitions, in float64."""
