"""Paths and URIs, writes that are whole or absent, and the model file."""
