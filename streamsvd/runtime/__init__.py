"""Settings, the memory plan, scheduling, scratch space and checkpoints."""
