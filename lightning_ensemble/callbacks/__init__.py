"""Lightning callbacks. They only connect Trainer hooks to the other packages."""
