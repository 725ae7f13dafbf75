"""Paths and URIs, atomic writes, and the model file."""
