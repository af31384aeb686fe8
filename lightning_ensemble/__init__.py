"""Better, calibrated predictions from one Lightning callback, and wrong labels found by another."""

import lazy_loader

# The names in `__init__.pyi` are imported on first use, so that the command line can answer without loading torch.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
