"""Matrices in the files and objects of other libraries."""
