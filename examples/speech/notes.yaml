# Teaches a tiny model, from scratch, to hear two hummed notes, wait, and name them, last note first.
# The dialogues are synthetic (make_dialogues.py), and their codes stand for no real codec.
method: speech
model:
  name: from-scratch
data:
  train: dialogues.jsonl
  codec: null
  codebook_size: 16
  test_fraction: 0.15
train:
  max_steps: 300
  learning_rate: 2.0e-3
  warmup_steps: 20
  logging_steps: 5
