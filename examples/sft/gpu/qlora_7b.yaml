# QLoRA on a 7B model, sized for one 24 GB GPU. `tuneyard check --gpu 24GB` shows the plan.
method: sft
model:
  name: Qwen/Qwen2.5-7B-Instruct
  quantization: 4bit
data:
  train: ../tickets.jsonl
train:
  batch_size: 32
  num_train_epochs: 2
  lr_scheduler_type: cosine
  warmup_steps: 0.03
  early_stopping_patience: 3
evaluate:
  metrics: [exact_match, valid_json]
