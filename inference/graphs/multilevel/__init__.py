"""Communities by moving nodes between them, and merging them into ever smaller graphs."""
