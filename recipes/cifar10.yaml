# lightning-ensemble run cifar10
# The filter paper's CNN on CIFAR-10, with the default filters
data:
  _target_: lightning_ensemble.data.sources.CIFAR10
  path: datasets  # torchvision downloads the data here
  batch_size: 100
  augment: false
model:
  _target_: lightning_ensemble.models.PaperCNN
  lr: 5.0e-4
filters:
  enabled: true
  versions: 4
boundary:
  enabled: false
  rounds: 1
trainer:
  max_epochs: 25
  devices: 1
