"""Training on several processes: set-up, FSDP's mesh, and tensor and sequence parallelism."""
