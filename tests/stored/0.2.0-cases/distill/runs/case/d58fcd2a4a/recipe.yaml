method: distill
name: case
seed: 42
output_dir: /tmp/stored/distill/runs
model:
  name: /tmp/stored/distill/base
  revision: null
  adapter: null
  quantization: none
  dtype: auto
  attention: null
  trust_remote_code: false
  tokenizer:
    name: null
    special_tokens: []
  class: null
  config: {}
lora:
  enabled: true
  variant: plain
  r: 2
  alpha: 32
  dropout: 0.0
  target_modules:
  - all-linear
  modules_to_save: []
data:
  train:
  - /tmp/stored/distill/rows.jsonl
  validation: []
  test: []
  validation_fraction: 0.1
  test_fraction: 0.35
  columns: {}
  max_length: 2048
  long_text: truncate
  max_rows: null
  max_bad_fraction: 0.05
  max_age: null
  system_prompt: null
  chat_template: null
  template_kwargs: {}
train:
  batch_size: 8
  shuffle_by: row
  num_train_epochs: 1.0
  max_steps: 6
  learning_rate: 0.01
  optim: null
  optim_args: {}
  lr_scheduler_type: linear
  warmup_steps: 0.0
  weight_decay: 0.0
  max_grad_norm: 1.0
  logging_steps: 3
  eval_steps: null
  save_steps: null
  save_total_limit: 1
  early_stopping_patience: null
  keep: best
  resume_from_checkpoint: null
  extra: {}
evaluate:
  metrics:
  - teacher_match
  - exact_match
  max_rows: 500
  slices: []
  sets: {}
  judge: null
  max_new_tokens: 4
gate:
  metric: loss
  tolerance: 9.0
  min_gain: null
  confidence: 0.95
  floors: {}
  approval: auto
  safeguards: false
sweep:
  trials: 8
  space: {}
  metric: null
  prune: true
export:
  format: null
  quantize: q8_0
hub:
  repo_id: null
  private: true
  merge: false
  checkpoints: false
  keep_checkpoints: null
  token_block: null
wandb:
  project: null
  entity: null
  group: null
  name: null
  tags: []
  mode: null
  key_block: null
mlflow:
  experiment: null
  tracking_uri: null
tensorboard: false
compute:
  processes: auto
  strategy: auto
  machines: null
  main_address: null
  accelerate_config: null
  micro_batch_tokens: auto
  activation_checkpointing: auto
  share_prefixes: auto
  fused_kernels: auto
  env: {}
distill:
  teacher: /tmp/stored/distill/teacher
  system_prompt: null
  max_new_tokens: 4
  on_policy: 1.0
  beta: 1.0
  temperature: 1.0
  filter: null
  filter_floor: 1.0
