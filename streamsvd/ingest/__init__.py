"""The external sort, which turns entries in any order into a store of tiles."""
