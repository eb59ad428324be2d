data:
  long_text: split
  max_length: 96
  test_fraction: 0.35
  train:
  - rows.jsonl
  - path: documents.jsonl
    weight: 0.2
  validation_fraction: 0.1
evaluate:
  max_new_tokens: 4
lora:
  r: 2
  variant: dora
method: sft
model:
  name: base
output_dir: runs
sweep:
  space:
    train.learning_rate:
    - 0.01
    - 0.001
    - 0.0001
train:
  batch_size: 8
  learning_rate: 0.01
  logging_steps: 3
  max_steps: 6
  save_total_limit: 1
