# Every weight trained, the blocks' matrices with Muon. See docs/reference/pretraining-study.md.
method: full
optim: muon
learning_rate: 5e-3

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
