"""Encoders turn pictures into vectors, and recordings and texts into bags."""
