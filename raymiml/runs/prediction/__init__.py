"""The commands that use a saved model or an encoder on a file, and the tables that they write."""
