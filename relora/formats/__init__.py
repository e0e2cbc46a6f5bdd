"""Reading and writing models, adapters and checkpoints. Nothing here trains."""
