"""Checksummed Zarr arrays, the tile format and ids."""
