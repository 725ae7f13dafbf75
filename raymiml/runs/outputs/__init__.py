"""The run directory: its files, its lock, and the checks before a run writes to it."""
