"""DataModule wrappers, and the recipes' data sources."""
