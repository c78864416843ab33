"""Choosing a backend and a configuration, checking it on new hardware, and reporting the choice."""
