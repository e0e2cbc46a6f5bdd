"""Turning flags, a recipe and the launcher's settings into a checked Config."""
