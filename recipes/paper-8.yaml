# lightning-ensemble run paper-8
# Filter paper, Figure 8: MNIST
extends: paper-6b
data:
  _target_: lightning_ensemble.data.sources.MNIST
  path: datasets
  batch_size: 100
