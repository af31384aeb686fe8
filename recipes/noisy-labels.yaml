# lightning-ensemble run noisy-labels
# Digits with a fifth of their labels made wrong: find them, and train again without them
data:
  _target_: lightning_ensemble.data.sources.Digits
  label_noise: 0.2
  batch_size: 100
model:
  _target_: lightning_ensemble.models.MLP
  hidden: [192]
  lr: 1.0e-2
ensemble:
  members: 5
boundary:
  rounds: 2
  threshold: 0.7
  fraction: 0.5
trainer:
  max_epochs: 100
  check_val_every_n_epoch: 10
  devices: 1
  log_every_n_steps: 10
