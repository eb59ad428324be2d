# A larger encoder with Ranger21, for a corpus of millions of molecules. Name yours: data.train=FILE.
method: mlm
name: molecules-large
model:
  name: from-scratch
  config: {hidden_size: 512, num_hidden_layers: 8, num_attention_heads: 8, num_key_value_heads: 4, dropout: 0.1}
data:
  train: ../molecules.csv
train:
  batch_size: 512
  num_train_epochs: 10
  learning_rate: 1.0e-3
  optim: ranger21
  optim_args: {use_madgrad: false, use_adabelief: false, warmdown_active: true}
  early_stopping_patience: 5
