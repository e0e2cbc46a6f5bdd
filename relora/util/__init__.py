"""General helpers for errors, files, the terminal and the Hugging Face Hub."""
