"""Spectral and causal methods for data larger than memory."""
