"""Metrics, their intervals and tests, and stratified splits."""
