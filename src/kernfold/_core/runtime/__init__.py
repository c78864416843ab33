"""Devices, arrays, launching and the disk cache."""
