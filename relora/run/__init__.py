"""Everything around the training loop: options, loading, checkpoints, metrics and exports."""
