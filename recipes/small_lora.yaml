# LoRA with no restarts, after a full-rank warm start. See docs/reference/pretraining-study.md.
method: lora
lora_r: 24
lora_alpha: 24
warm_start_steps: 300
relora_warmup_steps: 20
learning_rate: 4.2e-3
lora_learning_rate: 8e-3

# The same in every small_* recipe.
model_config: llama_tiny
dataset: python-stdlib
max_length: 64
embedding_learning_rate: 1.2e-2
adam_beta2: 0.95
warmup_steps: 100
max_steps: 1200
per_device_train_batch_size: 32
total_batch_size: 32
eval_steps: 300
save_steps: 300
save_total_limit: 1
