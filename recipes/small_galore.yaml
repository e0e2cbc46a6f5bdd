# GaLore at the adapters' rank. See docs/reference/pretraining-study.md.
method: galore
galore_rank: 24
galore_update_steps: 50
learning_rate: 4.2e-3
galore_scale: 1.2 # the matrices' rate is this times learning_rate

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
