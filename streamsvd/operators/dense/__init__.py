"""Dense matrices, in memory or in files."""
