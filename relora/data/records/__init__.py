"""What a record's fields mean: a text, a conversation or token ids."""
