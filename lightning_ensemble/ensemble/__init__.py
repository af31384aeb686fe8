"""`Ensemble`, with its members, optimizers, combiners and training rounds."""
