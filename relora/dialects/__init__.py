"""Translates other tools' settings into our options. See docs/reference/other-tools.md."""
