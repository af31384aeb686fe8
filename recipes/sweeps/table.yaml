# wandb sweep recipes/sweeps/table.yaml
# A W&B sweep over the table recipe. Put your own file and label column in the command.
program: lightning-ensemble
method: bayes
run_cap: 30
metric:
  name: ensemble/val_nll
  goal: minimize
parameters:
  model.lr: {distribution: log_uniform_values, min: 3.0e-4, max: 3.0e-2}
  model.input_dropout: {values: [0.0, 0.1, 0.3, 0.5]}
  trainer.max_epochs: {values: [15, 30, 60]}
command:
  - ${env}
  - ${program}
  - run
  - table
  - data.path=patients.csv
  - data.target=outcome
  - logger=wandb
  - ${args_no_hyphens}
