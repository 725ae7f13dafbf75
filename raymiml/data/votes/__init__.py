"""Annotators' votes, and their consensus."""
