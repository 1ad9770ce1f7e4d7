"""Edge lists and Matrix Market files."""
