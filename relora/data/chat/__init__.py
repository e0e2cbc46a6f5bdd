"""Rendering conversations with chat templates, and finding the tokens to train on."""
