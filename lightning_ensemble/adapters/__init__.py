"""The only code that runs a user's model. The algorithms see a `ModelAdapter`, and never the model's own interface."""

from torch import nn

from lightning_ensemble.adapters.base import ModelAdapter
from lightning_ensemble.adapters.explicit import ExplicitAdapter
from lightning_ensemble.adapters.spec import ModelSpec
from lightning_ensemble.adapters.tracing.adapter import TracedAdapter


def load_adapter(model: nn.Module, spec: ModelSpec) -> ModelAdapter:
    """Return the adapter for a saved `spec`. It can read batches only after `bind_batches`."""
    return (TracedAdapter if spec.is_traced else ExplicitAdapter)(model, spec)
