# Teaches a small vision-language model to write the SVG of a picture.
# The rows are synthetic: make_shapes.py draws one coloured shape on a coarse grid.
# With the svg extra (pip install 'tuneyard[svg]'), answers are also drawn and compared as pictures.
method: vlm
model:
  name: HuggingFaceTB/SmolVLM-256M-Instruct
data:
  train: shapes.jsonl
  max_pixels: 65536  # one tile of 256 x 256, which is 16 tokens
  test_fraction: 0.12
train:
  batch_size: 4
  learning_rate: 1.0e-3
  warmup_steps: 3
  eval_steps: 20
