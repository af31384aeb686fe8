# lightning-ensemble run paper-6a
# Filter paper, Figure 6(a): CIFAR-10, filters on the output layer
experiment: filter_paper
data:
  _target_: lightning_ensemble.data.sources.CIFAR10
  path: datasets  # torchvision downloads the data here
  batch_size: 100
model:
  _target_: lightning_ensemble.models.PaperCNN
  lr: 1.0e-4
filters:
  versions: 10
  start: base
  preparation: 1
  partition: false
  steps: 10000
  filter_steps: 10000
study:
  per_class: null
  filters_on_all: false
  deep_ensemble: 3
  refine_steps: 10000
  bases: null  # a folder keeps the trained networks for the next recipe
trainer:
  max_epochs: 100
  devices: 1
