# The paper's 1.3B run on C4. docs/paper.md lists its sources, baselines and ablation.
model_config: llama_1.3b
tokenizer: t5-base
dataset: allenai/c4
dataset_config: en
eval_split: validation
max_eval_samples: 50000 # unconfirmed
packing: false # one document a row, cut or padded
max_length: 512 # unconfirmed

method: relora
lora_r: 128
lora_alpha: 32
lora_dropout: 0.1
warm_start_steps: 10000 # unconfirmed, from notes on the final paper
relora_steps: 5000 # unconfirmed
relora_warmup_steps: 50 # unconfirmed, from notes on the final paper
prune_ratio: 0.99 # unconfirmed

learning_rate: 4e-4 # unconfirmed
# The authors advise 1.5 to 2 times that for the adapters: lora_learning_rate.
warmup_steps: 500 # unconfirmed
new_schedule_after_warm_start: true
max_steps: 30000 # unconfirmed, from notes on the final paper
total_batch_size: 1504 # unconfirmed: this batch and length make the reported 23.1B tokens
per_device_train_batch_size: 8
mixed_precision: bf16

eval_steps: 1000
save_steps: 1000
save_total_limit: 2
