"""The kernels' text. No file here is imported: `launches/source.py` joins them, after a call's constants."""
