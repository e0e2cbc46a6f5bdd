"""What a finished run writes and reports."""
