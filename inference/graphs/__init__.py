"""Matrices seen as graphs."""
