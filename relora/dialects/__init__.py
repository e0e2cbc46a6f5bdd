"""Other tools' settings as our own options. docs/other-tools.md has the table for users."""
