"""Table reader: parses a file into cells, infers each column's type and role, and builds a DataModule."""

from lightning_ensemble.utilities.errors import import_optional

import_optional("pyarrow", "recipes")
