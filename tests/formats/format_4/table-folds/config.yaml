# Repeat this run with: lightning-ensemble run THIS_FILE
experiment: classify
seed: 0
output_dir: null
logger: none
data:
  _target_: lightning_ensemble.data.sources.Table
  path: table.csv
  target: -1
  multi_label: null
  id: null
  group: null
  time: null
  test_path: null
  corrections: null
  batch_size: null
  folds: 2
  val_fraction: 0.3
  test_fraction: 0.2
model:
  _target_: lightning_ensemble.models.TableEnsemble
  members: 2
  hidden:
  - 4
  dropout: 0.1
  input_dropout: 0.5
  column_dropout: 0.35
  mixup: 0.6
  lr: 0.006
  weight_decay: 0.25
  schedule: cosine
  class_weight: null
ensemble:
  members: null
filters:
  enabled: true
  sources: auto
  versions: 2
  width: 4
  cautious: true
boundary:
  enabled: true
  rounds: 1
decision:
  optimize: f1
  min_recall: null
  costs: null
trainer:
  max_epochs: 6
  check_val_every_n_epoch: 10
  devices: 1
  log_every_n_steps: 5
