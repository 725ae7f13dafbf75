"""`raymiml audit`, and the files that only it writes."""
