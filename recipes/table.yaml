# lightning-ensemble run table data.path=patients.csv data.target=outcome
# Your CSV, Excel or Parquet table
seed: 0
output_dir: null  # null is the next free folder under runs/
logger: csv  # csv, tensorboard, wandb or none
data:
  _target_: lightning_ensemble.data.sources.Table
  path: ???
  target: -1  # a column's name, or its position from 0; -1 is the last. A list gives a column for each tag
  multi_label: null  # whether the label column holds joined tags, such as joy|love; null works it out
  id: null  # null recognises identifier columns by itself
  group: null  # rows that share a value in this column stay in one split; null is any identifier that repeats
  time: null  # a column of dates, to test on the latest rows
  test_path: null  # a file of test rows
  corrections: null  # an audit's samples.csv, after you have edited it
  batch_size: null  # null is a fifth of the training rows, and at most 256, or 512 for over 20,000
  folds: auto  # 5-fold cross-validation for up to about 12,000 rows; 1 keeps a validation split
  val_fraction: null  # null is 0.1, or folds for a small table
  test_fraction: 0.2
model:
  _target_: lightning_ensemble.models.TableEnsemble
  members: null  # null is 16 networks for up to 2,000 rows, 8 up to 20,000, and otherwise 4, divided among any folds
  hidden: [128, 64]
  dropout: 0.1
  input_dropout: 0.5  # this and the next two are for a small table, and are lowered for a large one
  column_dropout: 0.35
  mixup: 0.6
  lr: 6.0e-3
  weight_decay: 0.25
  schedule: cosine
  class_weight: null  # balanced, or weights by class name such as {fraud: 5}
filters:
  enabled: true
  sources: auto  # auto is [gradient_boosting, extra_trees], unless the table is multi-label
  versions: 1
  width: 64
  cautious: true  # the model is an ensemble already, so the filters count only as far as validation supports them
decision:  # set at most one; without any, the most probable class is predicted
  optimize: null  # f1, balanced_accuracy or accuracy
  min_recall: null  # such as 0.9, or {fraud: 0.9}
  costs: null  # a table with a row for each true class, and a column for each predicted class
boundary:
  enabled: true
  rounds: 1  # 1 only watches. More train an ensemble again without the doubtful samples.
ensemble:
  members: null  # null is one model, or five with rounds
trainer:
  max_epochs: auto  # from 60 for a tiny table down to 4
  check_val_every_n_epoch: 10
  devices: 1
  log_every_n_steps: 5
