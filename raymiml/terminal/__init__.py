"""What the command line draws: progress on stderr, results on stdout."""
