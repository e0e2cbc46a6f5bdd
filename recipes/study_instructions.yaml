# A model of Python learns to write a function from its description. See docs/reference/defaults.md.
model_name_or_path: runs/studies/base/final # benchmarks/prepare_studies.py makes this and the data
dataset: runs/studies/instructions_train.jsonl
eval_dataset: runs/studies/instructions_test.jsonl
max_length: 160

lora_r: 4
lora_alpha: 8
relora_steps: 125

num_train_epochs: 1
warmup_ratio: 0.05
per_device_train_batch_size: 12
logging_steps: 50
eval_steps: 0
save_total_limit: 1
