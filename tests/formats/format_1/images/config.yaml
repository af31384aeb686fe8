# Repeat this run with: lightning-ensemble run THIS_FILE
experiment: classify
seed: 0
output_dir: null
logger: none
data:
  _target_: lightning_ensemble.data.sources.Images
  path: photos
  image_size: 4
  batch_size: 64
  augment: true
model:
  _target_: lightning_ensemble.models.MLP
  hidden:
  - 4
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
  devices: 1
  log_every_n_steps: 10
