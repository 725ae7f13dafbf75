"""One reader per file format. `dispatch` picks the reader for a file."""
