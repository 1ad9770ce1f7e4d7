"""The commands ``dose`` and ``pce``."""
