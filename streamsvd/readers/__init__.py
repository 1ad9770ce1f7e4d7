"""Edge lists, Matrix Market files and tables."""
