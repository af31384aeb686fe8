"""Sets the environment before any library reads it, in pytest and in the subprocesses that the tests start."""

import os

os.environ.update(
    WANDB_MODE="offline", WANDB_ERROR_REPORTING="false", WANDB_SILENT="true", MPLBACKEND="Agg", OMP_NUM_THREADS="1"
)
# The hub's HTTP client raises OverflowError for a timeout of millions of seconds.
os.environ["HF_HUB_ETAG_TIMEOUT"] = str(min(int(os.environ.get("HF_HUB_ETAG_TIMEOUT", 10)), 300))
