# DPO of a 7B model with QLoRA on about 60,000 public pairs, sized for one 24 GB GPU.
# `tuneyard check` estimates its memory on your machine.
method: dpo
output_dir: runs
model:
  name: Qwen/Qwen2.5-7B-Instruct
  quantization: 4bit
data:
  train: trl-lib/ultrafeedback_binarized
  validation_fraction: 0.01
  test_fraction: 0.01
  max_length: 2048
dpo:
  beta: 0.05
train:
  batch_size: 64
  learning_rate: 1.0e-5
  lr_scheduler_type: cosine
  warmup_steps: 0.1
evaluate:
  max_new_tokens: 1024
