# lightning-ensemble run images data.path=photos/
# Your images, in a folder for each class or listed in a table
seed: 0
output_dir: null  # null is the next free folder under runs/
logger: csv  # csv, tensorboard, wandb or none
data:
  _target_: lightning_ensemble.data.sources.Images
  path: ???  # the folder, or a table of files and their labels
  folder: null  # where a table's images are; null is the table's own folder
  target: -1  # a table's label column, which may hold joined tags, or a list of columns with one for each tag
  image_size: null  # null is the images' usual longer side, from 32 to 224
  test_path: null  # a folder of test images
  group: null  # a pattern such as patient\d+; images whose paths give the same match stay in one split
  corrections: null  # an audit's samples.csv, after you have edited it
  folds: auto  # 5-fold cross-validation for a frozen backbone and up to about 12,000 images; 1 keeps a validation split
  batch_size: 64
  augment: true  # small shifts and mirroring, unless the backbone is frozen
model:
  _target_: lightning_ensemble.models.PretrainedClassifier
  name: facebook/dinov2-small  # any timm, Hugging Face or torchvision model, or a model's folder
  frozen: null  # null freezes any model but torchvision's; false fine-tunes it
  weights: null  # a file of weights for that model, or DEFAULT for the pretrained ones of a torchvision model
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
  max_epochs: auto  # 10 to 100 for a frozen backbone, 5 to fine-tune one, and otherwise 15
  devices: 1
  log_every_n_steps: 10
