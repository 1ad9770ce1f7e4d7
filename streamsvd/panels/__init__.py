"""Tall thin matrices, wherever their rows are kept, and their algebra."""
