"""The job file: its schema, loading and overrides."""
