# Teaches a small model, from thumbs up and down, to give a step to try and not to stall.
# The log is synthetic: make_feedback.py builds it from model-written phrasings,
# so test rows are new combinations of phrasings that training has seen.
method: kto
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train: feedback.csv
  system_prompt: You are the IT help desk. Be brief.
  test_fraction: 0.25
evaluate:
  max_new_tokens: 24
train:
  learning_rate: 5.0e-4
