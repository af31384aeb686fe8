# lightning-ensemble run text data.path=tickets.csv data.text=message data.target=team
# Your texts, in a CSV, Excel or Parquet table
seed: 0
output_dir: null  # null is the next free folder under runs/
logger: csv  # csv, tensorboard, wandb or none
data:
  _target_: lightning_ensemble.data.sources.Text
  path: ???
  text: null  # a column's name, or a list of them; null is the table's one column of free text
  target: -1  # a column's name, or its position from 0; -1 is the last. A list gives a column for each tag
  multi_label: null  # whether the label column holds joined tags, such as joy|love; null works it out
  group: null  # rows that share a value in this column stay in one split; null is any identifier that repeats
  time: null  # a column of dates, to test on the latest rows
  test_path: null  # a file of test rows
  corrections: null  # an audit's samples.csv, after you have edited it
  folds: auto  # 5-fold cross-validation for a frozen backbone and up to about 12,000 texts; 1 keeps a validation split
  batch_size: 64
model:
  _target_: lightning_ensemble.models.PretrainedClassifier
  name: auto  # any Hugging Face text model, or its folder; auto is all-MiniLM-L6-v2, or a multilingual one if that cannot encode the texts
  frozen: true  # false fine-tunes it
  max_length: null  # tokens read of each text; null is a sentence-transformers model's own, up to 512, and otherwise 256
  lr: 1.0e-3
  weight_decay: 0.05
  schedule: cosine
  class_weight: null  # balanced, or weights by class name such as {fraud: 5}
filters:
  enabled: true
  sources: auto  # auto is [kernel_ridge, discriminant] for a frozen backbone
  versions: 4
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
  max_epochs: auto  # 10 to 100 for a frozen backbone, and 5 to fine-tune one
  devices: 1
  log_every_n_steps: 10
