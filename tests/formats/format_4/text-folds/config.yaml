# Repeat this run with: lightning-ensemble run THIS_FILE
experiment: classify
seed: 0
output_dir: null
logger: none
data:
  _target_: lightning_ensemble.data.sources.Text
  path: text.csv
  text: message
  target: -1
  multi_label: null
  group: null
  time: null
  test_path: null
  corrections: null
  folds: 2
  batch_size: 64
  val_fraction: 0.3
model:
  _target_: lightning_ensemble.models.PretrainedClassifier
  name: ./backbone
  frozen: true
  max_length: null
  lr: 0.001
  weight_decay: 0.05
  schedule: cosine
  class_weight: null
ensemble:
  members: null
filters:
  enabled: true
  sources: auto
  versions: 2
  width: 4
boundary:
  enabled: true
  rounds: 1
decision:
  optimize: f1
  min_recall: null
  costs: null
trainer:
  max_epochs: 6
  devices: 1
  log_every_n_steps: 10
