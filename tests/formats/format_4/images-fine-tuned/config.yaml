# Repeat this run with: lightning-ensemble run THIS_FILE
experiment: classify
seed: 0
output_dir: null
logger: none
data:
  _target_: lightning_ensemble.data.sources.Images
  path: photos
  folder: null
  target: -1
  image_size: 8
  test_path: null
  group: null
  corrections: null
  batch_size: 64
  augment: true
  val_fraction: 0.3
model:
  _target_: lightning_ensemble.models.PretrainedClassifier
  name: ./backbone
  frozen: false
  weights: null
  lr: 0.001
  weight_decay: 0.05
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
  max_epochs: 6
  devices: 1
  log_every_n_steps: 10
