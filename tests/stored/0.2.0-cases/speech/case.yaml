data:
  codebook_size: 16
  codec: null
  test_fraction: 0.35
  train: rows.jsonl
  validation_fraction: 0.1
method: speech
model:
  config:
    hidden_size: 8
    intermediate_size: 32
    num_attention_heads: 2
    num_hidden_layers: 1
  name: from-scratch
output_dir: runs
train:
  batch_size: 8
  learning_rate: 0.01
  logging_steps: 3
  max_steps: 6
  save_total_limit: 1
