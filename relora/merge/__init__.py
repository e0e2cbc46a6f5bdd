"""What merge_lora.py needs around its main job."""
