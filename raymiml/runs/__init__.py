"""A job becomes a run directory; and the other things that the command line does."""
