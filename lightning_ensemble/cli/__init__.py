"""The command-line interface. `main`, `config`, `console` and `output_directory` must not import torch."""
