"""ReLoRA inside other training code: any loop, or transformers' Trainer."""
