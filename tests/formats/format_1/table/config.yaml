# Repeat this run with: lightning-ensemble run THIS_FILE
experiment: classify
seed: 0
output_dir: null
logger: none
data:
  _target_: lightning_ensemble.data.sources.Table
  path: table.csv
  target: -1
  id: null
  batch_size: null
  val_fraction: 0
  test_fraction: 0.2
  separator: ;
model:
  _target_: lightning_ensemble.models.TableMLP
  hidden:
  - 4
  dropout: 0.2
  input_dropout: 0.3
  column_dropout: 0.2
  mixup: 0.5
  lr: 0.005
  weight_decay: 0.1
  schedule: cosine
ensemble:
  members: null
filters:
  enabled: true
  versions: 2
  width: 4
boundary:
  enabled: true
  rounds: 1
trainer:
  max_epochs: 5
  check_val_every_n_epoch: 10
  devices: 1
  log_every_n_steps: 5
