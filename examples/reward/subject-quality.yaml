# Teaches a small model to score subject lines: short ones with the product and the order number come first.
# The pairs are synthetic: make_subjects.py builds them from model-written phrasings.
# The test pairs have products and problems that training has not seen.
method: reward
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train: train.jsonl
  test: test.jsonl
  system_prompt: Write a short subject line for the customer's message, with the product and the order number.
train:
  learning_rate: 5.0e-4
evaluate:
  slices: [flaw]
