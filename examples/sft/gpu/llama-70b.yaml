# LoRA on a 70B model, sharded over eight 80 GB GPUs. Plan it on any machine:
#   tuneyard check examples/sft/gpu/llama-70b.yaml --gpu 8xH100
# The model is gated: accept its licence on the Hub, and set HF_TOKEN.
method: sft
model:
  name: meta-llama/Llama-3.3-70B-Instruct
data:
  train: ../tickets.jsonl
train:
  batch_size: 128
  num_train_epochs: 3
  learning_rate: 1.0e-4
  lr_scheduler_type: cosine
  warmup_steps: 0.03
evaluate:
  metrics: [exact_match, valid_json]
compute:
  strategy: fsdp
