# small_relora_best in the adapters' memory: its warm start is stateless. See docs/reference/pretraining-study.md.
method: relora
lora_r: 24
lora_alpha: 24
warm_start_steps: 300
warm_start_optim: stateless
relora_steps: 50
relora_warmup_steps: 0
restart_init: orthogonal
optimizer_reset: zero
optim: muon
momentum: 0.9
learning_rate: 1.2e-2
lora_learning_rate: 1e-2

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
