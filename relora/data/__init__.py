"""Everything between the files that `--dataset` names and the batch of a training step."""
