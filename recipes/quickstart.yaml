# lightning-ensemble run quickstart
# Filters and a label check on scikit-learn's digits, with no download
seed: 0
output_dir: null  # null is the next free folder under runs/
logger: csv  # csv, tensorboard, wandb or none
data:
  _target_: lightning_ensemble.data.sources.Digits
  batch_size: 50
  val_fraction: 0.15
  test_fraction: 0.3
model:
  _target_: lightning_ensemble.models.PaperCNN
  lr: 1.0e-3
filters:
  enabled: true
  versions: 4
boundary:
  enabled: true
  rounds: 1  # 1 only watches. More train an ensemble again without the doubtful samples.
trainer:
  max_epochs: 10
  devices: 1
  log_every_n_steps: 10
