"""Detection of label errors, duplicates and outliers, and the per-sample result tables."""
