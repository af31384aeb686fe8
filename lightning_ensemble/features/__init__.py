"""Feature extraction from a user's model: layer capture for one batch, and a `FeatureSet` for a dataset."""
