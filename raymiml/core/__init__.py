"""Errors, limits, memory, progress and the executor protocol, which every layer uses."""
