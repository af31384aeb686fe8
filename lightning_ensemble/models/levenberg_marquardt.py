"""The documented import path of `LevenbergMarquardtEnsemble`, which is defined in the `ensemble` package."""

from lightning_ensemble.ensemble.levenberg_marquardt import LevenbergMarquardtEnsemble

__all__ = ["LevenbergMarquardtEnsemble"]
