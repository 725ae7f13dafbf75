"""What label cells mean, in a table, a second file, a file of votes or a trusted file."""
