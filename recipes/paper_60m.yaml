# The paper's 60M run on C4. docs/paper.md lists its sources, baselines and ablation.
model_config: llama_60m
tokenizer: t5-base
dataset: allenai/c4
dataset_config: en
eval_split: validation
max_eval_samples: 50000 # unconfirmed
packing: false # one document a row, cut or padded
max_length: 256

method: relora
lora_r: 128
lora_alpha: 32
lora_dropout: 0.1
warm_start_steps: 2000 # unconfirmed; one cycle, as at the larger sizes
relora_steps: 2000 # this and the next two are from the authors' recorded command
relora_warmup_steps: 50
prune_ratio: 0.9

learning_rate: 1e-3
# The authors advise 1.5 to 2 times that for the adapters: lora_learning_rate.
warmup_steps: 500
new_schedule_after_warm_start: true
max_steps: 10000
total_batch_size: 480
per_device_train_batch_size: 60
mixed_precision: bf16

eval_steps: 1000
save_steps: 1000
save_total_limit: 2
