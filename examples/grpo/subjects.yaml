# Teaches a small model to write a short subject line for a customer's message, with the product and the order number.
# The rows hold no answers: two functions in checks.py score what the model writes.
# The messages are synthetic: make_messages.py builds them from a few phrasings.
method: grpo
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train: messages.jsonl
  system_prompt: Write a short subject line for the customer's message, with the product and the order number.
  test_fraction: 0.2
grpo:
  rewards: [checks:names_the_facts, checks:is_short]
  max_new_tokens: 24
train:
  batch_size: 6
  max_steps: 20
  learning_rate: 5.0e-4
