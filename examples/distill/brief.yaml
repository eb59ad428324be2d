# Teaches a small model to answer in one short sentence without being told to. Only its teacher gets the instruction.
# The rows hold no answers: the student writes its own, and learns what the teacher would have said at each token.
# The questions are synthetic: make_questions.py builds them from a few phrasings.
method: distill
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train: questions.jsonl
  columns: {group: thing}
  validation_fraction: 0
  test_fraction: 0.25
distill:
  teacher: HuggingFaceTB/SmolLM2-360M-Instruct
  system_prompt: Answer in one short sentence of at most twelve words. Give no details and no examples.
  max_new_tokens: 32
train:
  batch_size: 12
  max_steps: 12
  learning_rate: 1.0e-3
