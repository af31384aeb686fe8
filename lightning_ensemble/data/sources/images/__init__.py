"""Image reader: finds the files, decodes them, and builds a DataModule."""
