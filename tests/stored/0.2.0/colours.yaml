output_dir: runs
model: {name: base}
lora: {r: 4, alpha: 16}
data: {train: rows.jsonl, system_prompt: You name colours., validation_fraction: 0.1, test_fraction: 0.2}
train: {batch_size: 8, max_steps: 40, learning_rate: 0.01, logging_steps: 5, save_total_limit: 1}
evaluate: {max_new_tokens: 6}
