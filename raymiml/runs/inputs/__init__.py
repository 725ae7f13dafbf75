"""A job's data files, and their split into training, validation and test data."""
