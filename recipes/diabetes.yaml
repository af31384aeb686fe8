# lightning-ensemble run diabetes
# The spectral paper's procedure on a 50/50 split of the Pima diabetes table
extends: gaussians
data:
  _target_: lightning_ensemble.data.sources.Diabetes
  test_fraction: 0.5
  val_fraction: 0
study:
  runs: 10
  penalty: 2.0  # the paper has none, and does worse
