# The paper's 350M run on C4. docs/paper.md lists its sources, baselines and ablation.
model_config: llama_350m
tokenizer: t5-base
dataset: allenai/c4
dataset_config: en
eval_split: validation
max_eval_samples: 50000 # unconfirmed
packing: false # one document a row, cut or padded
max_length: 512

method: relora
lora_r: 128
lora_alpha: 32
lora_dropout: 0.1
warm_start_steps: 5000
relora_steps: 5000
relora_warmup_steps: 100
prune_ratio: 0.7 # as in the authors' recorded command; the paper says 0.99

learning_rate: 5e-4
# The authors advise 1.5 to 2 times that for the adapters: lora_learning_rate.
warmup_steps: 1000
new_schedule_after_warm_start: true
max_steps: 20000
total_batch_size: 1152
per_device_train_batch_size: 24
mixed_precision: bf16

eval_steps: 1000
save_steps: 1000
save_total_limit: 2
