"""Estimating a run's peak memory before it starts. See docs/reference/memory.md."""
