"""Triton's language. These files are not imported: `sequences.py` joins their text, after a call's constants."""
