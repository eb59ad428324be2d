# Teaches a small encoder the grammar of SMILES from scratch, with a tokenizer built from the training rows.
# The molecules are synthetic: make_molecules.py joins fragments by fixed rules.
method: mlm
model:
  name: from-scratch
  config: {hidden_size: 128, num_hidden_layers: 3, sliding_window: 16}
data:
  train: molecules.csv
train:
  num_train_epochs: 5
