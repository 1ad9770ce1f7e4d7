"""Clustering, embedding, matrix completion and PCA."""
