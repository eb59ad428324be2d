# The vectorizer with Qwen2.5-VL 3B and QLoRA, for one CUDA GPU.
# Needs the svg extra. Point data.train at your own rows of {"image": ..., "svg": ...}.
method: vlm
model:
  name: Qwen/Qwen2.5-VL-3B-Instruct
  quantization: 4bit  # the language model only; none is faster where it fits
data:
  train: ../shapes.jsonl
  system_prompt: Write the picture as SVG code, and nothing else.
  max_pixels: 200704  # 448 x 448, which is at most 256 tokens
  max_length: 4096
  test_fraction: 0.1
train:
  batch_size: 16
  num_train_epochs: 3
  learning_rate: 2.0e-4
  lr_scheduler_type: cosine
  warmup_steps: 0.05
evaluate:
  metrics: [valid_svg, pixel_similarity]
  validation_rows: 16
gate:
  metric: pixel_similarity
