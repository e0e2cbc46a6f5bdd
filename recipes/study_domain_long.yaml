# A model of Python learns C++ headers, for 1000 steps. See docs/reference/defaults.md.
model_name_or_path: runs/studies/base/final # benchmarks/prepare_studies.py makes this and the data
dataset: runs/studies/headers_train.jsonl
eval_dataset: runs/studies/headers_test.jsonl
max_length: 64

lora_r: 4
lora_alpha: 8
relora_steps: 200

max_steps: 1000
warmup_ratio: 0.05
per_device_train_batch_size: 12
logging_steps: 50
eval_steps: 0
save_total_limit: 1
