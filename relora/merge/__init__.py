"""The parts of merge_lora.py: finding adapters, planning a merge, writing and verifying it."""
