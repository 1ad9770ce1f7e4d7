"""Operators: the only way that anything above storage sees data."""
