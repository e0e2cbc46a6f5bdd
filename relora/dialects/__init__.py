"""Translates other tools' settings into our options. docs/other-tools.md lists them for users."""
