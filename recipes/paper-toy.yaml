# lightning-ensemble run paper-toy
# Filter paper, Figures 1 to 5: the toy problem
experiment: filter_toy
data:
  _target_: lightning_ensemble.data.sources.FourCentres
  batch_size: 100
  val_fraction: 0
model:
  _target_: lightning_ensemble.models.MLP
  hidden: [128]
  lr: 1.0e-4
filters:
  versions: 10
  start: base
  depth: all
  filter_steps: 10000
trainer:
  max_steps: 10000
  max_epochs: -1
  devices: 1
  enable_progress_bar: false
