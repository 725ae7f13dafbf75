"""`raymiml tune`: a sweep over a model's settings."""
