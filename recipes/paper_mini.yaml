# The paper's protocol at a size where rank is the bottleneck: offline, minutes on one core.
# docs/paper.md has its results.
model_config: llama_mini
dataset: python-stdlib
max_length: 64

method: relora
lora_r: 4
lora_alpha: 8
warm_start_steps: 500
relora_steps: 250
relora_warmup_steps: 15

learning_rate: 6e-3
lora_learning_rate: 1.2e-2
embedding_learning_rate: 1.2e-2
adam_beta2: 0.99  # 0.999 in the paper, whose runs are ten times as long
warmup_steps: 50
new_schedule_after_warm_start: true
max_steps: 2000
total_batch_size: 32
per_device_train_batch_size: 32

eval_steps: 250
save_steps: 250
