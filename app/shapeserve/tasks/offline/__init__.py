"""Score a file with no server: a reader gives tables, a scorer results, and a writer rows."""
