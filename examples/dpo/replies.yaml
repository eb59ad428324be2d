# Teaches a small model to prefer support replies that give a next step to brush-offs and made-up promises.
# The pairs are synthetic: make_replies.py builds them from model-written phrasings,
# so test pairs are new combinations of phrasings that training has seen.
method: dpo
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train: replies.jsonl
  system_prompt: You answer the customers of an online shop. Be brief, and give the next step.
  test_fraction: 0.15
dpo:
  beta: 0.1
train:
  learning_rate: 2.0e-4
