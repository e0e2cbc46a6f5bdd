"""Errors, files, the terminal and the hub: what any program needs."""
