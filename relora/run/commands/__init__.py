"""What train_relora.py does before the first step, and its --dry_run and --eval_only."""
