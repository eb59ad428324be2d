# LoRA on a 1.7B model, from stereo recordings. It needs a GPU, Mimi and your own dialogues.
method: speech
output_dir: runs
model:
  name: HuggingFaceTB/SmolLM2-1.7B-Instruct
lora: {r: 64, alpha: 128}
data:
  train: recordings.jsonl  # {"path": "calls/0001.wav"} a line, with calls/0001.json beside each WAV
  codec: kyutai/mimi
  codebooks: 8
train:
  num_train_epochs: 3
  warmup_steps: 0.05
  loss_weights: {codebooks: [1.0, 0.1]}
