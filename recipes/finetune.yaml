# Fine-tune a small model on instructions or chats. Add --dataset; see docs/reference/data.md.
model_name_or_path: HuggingFaceTB/SmolLM2-135M

method: relora
lora_r: 16
lora_alpha: 32

warmup_steps: 5
num_train_epochs: 1
per_device_train_batch_size: 2
total_batch_size: 4

logging_steps: 5
eval_steps: 50
save_steps: 50
save_total_limit: 2
keep_best_checkpoint: true
