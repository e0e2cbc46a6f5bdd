"""Evaluating, and logging to metrics.jsonl, the terminal and the trackers."""
