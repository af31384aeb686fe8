"""Calibrated ensemble predictions from a `FeatureSet`: probes, filters, stacking and the predictor."""
