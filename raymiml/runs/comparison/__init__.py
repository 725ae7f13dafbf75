"""`raymiml compare`: several models on the same splits."""
