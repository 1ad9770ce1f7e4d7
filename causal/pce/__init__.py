"""Localized principal causal effects."""
