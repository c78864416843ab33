"""Triton's language. These files are not imported: `program.py` joins their text, after a call's constants."""
