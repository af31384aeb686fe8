# lightning-ensemble run gaussians
# The spectral paper's two Gaussians at full size, with one recursion
experiment: spectral_paper
data:
  _target_: lightning_ensemble.data.sources.Gaussians
  train_size: 400
  test_size: 30000
  val_fraction: 0
study:
  members: 50
  runs: 50
  hidden: 3
  cycles: 50
  threshold: 0.7  # or a list, with one for each run
  fraction: 0.5
  penalty: 0.0
  input_penalty: 0.0
# These are the paper's settings. The best found: study.hidden=6 study.penalty=0.001 study.input_penalty=4
