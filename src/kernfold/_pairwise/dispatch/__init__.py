"""Choosing a device and a backend for a problem."""
