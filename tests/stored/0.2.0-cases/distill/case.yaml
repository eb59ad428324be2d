data:
  test_fraction: 0.35
  train: rows.jsonl
  validation_fraction: 0.1
distill:
  max_new_tokens: 4
  teacher: teacher
evaluate:
  max_new_tokens: 4
gate:
  metric: loss
  safeguards: false
  tolerance: 9
lora:
  r: 2
method: distill
model:
  name: base
output_dir: runs
train:
  batch_size: 8
  learning_rate: 0.01
  logging_steps: 3
  max_steps: 6
  save_total_limit: 1
