# lightning-ensemble run mnist
# The filter paper's CNN on MNIST, with the default filters
data:
  _target_: lightning_ensemble.data.sources.MNIST
  path: datasets  # torchvision downloads the data here
  batch_size: 100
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
  max_epochs: 10
  devices: 1
