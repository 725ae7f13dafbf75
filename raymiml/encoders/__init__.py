"""Encode pictures as feature vectors with a timm backbone."""
