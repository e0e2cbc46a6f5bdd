"""Faster or leaner replacements for parts of the model. See `--fast_paths` to turn them off."""
