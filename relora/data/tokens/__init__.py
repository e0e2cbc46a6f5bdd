"""Tokenizing, packing and caching the training sequences."""
