"""One reader per format, and what is done to data before training."""
