"""Choosing the eval set, and keeping it out of training."""
