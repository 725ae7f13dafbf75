"""A sweep: its space, the choice of its next trial, and one trial. None of it needs Ray."""
