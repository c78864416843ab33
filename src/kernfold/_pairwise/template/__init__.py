"""The tiled kernel, written once for every language."""
