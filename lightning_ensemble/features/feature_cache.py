"""A cache of the features that one callback extracts at the end of a fit, for reuse by the other callback."""

from collections.abc import Hashable
from weakref import WeakKeyDictionary

from torch import nn

from lightning_ensemble.adapters.base import ModelAdapter
from lightning_ensemble.adapters.runtime import Runtime
from lightning_ensemble.adapters.spec import ModelSpec
from lightning_ensemble.data.sequential import SequentialIndexLoader, SequentialLoader
from lightning_ensemble.features.feature_set import FeatureSet
from lightning_ensemble.utilities.layers import compute_fingerprint

# Keyed by the Trainer's module, which has an entry only between `enable_cache` and `disable_cache`.
_caches: WeakKeyDictionary[nn.Module, dict[Hashable, tuple[str, ModelSpec, FeatureSet]]] = WeakKeyDictionary()


def enable_cache(module: nn.Module) -> None:
    """Enable `put_features` to cache the features of `module` and its members."""
    _caches[module] = {}


def disable_cache(module: nn.Module) -> None:
    """Disable caching for `module`, and free any remaining features."""
    _caches.pop(module, None)


def is_cache_enabled(runtime: Runtime) -> bool:
    """Return whether caching is enabled for `runtime.model`."""
    return runtime.model in _caches


def _make_key(adapter: ModelAdapter, loader: SequentialLoader, seed: int) -> Hashable:
    head_spec = adapter.with_layers(()).spec
    # `fast_dev_run` reads only the first samples of the same loader.
    sample_count = len(loader.indices) if isinstance(loader, SequentialIndexLoader) else None
    return id(adapter.model), id(loader.loader), id(loader.dataset), sample_count, head_spec, adapter.batch_format, seed


def _compute_digest(runtime: Runtime, adapter: ModelAdapter, loader: SequentialLoader) -> str:
    """Return a digest of the weights and of one batch's outputs, which reflect settings such as a temperature."""
    batch = runtime.get_example_batch(loader)
    with runtime.use_eval_mode(), runtime.autocast():
        output = adapter.with_layers(()).forward_batch(batch).output
    output_digest = compute_fingerprint(adapter.model, {"logits": output.logits, "features": output.head_input})
    return runtime.compute_fingerprint() + runtime.ranks.gather(output_digest)[0]


def put_features(runtime: Runtime, adapter: ModelAdapter, loader: SequentialLoader, features: FeatureSet) -> None:
    """Cache `features`, extracted with seed 0, if caching is enabled. Every rank must call this function."""
    if is_cache_enabled(runtime) and isinstance(loader, SequentialIndexLoader):
        digest = _compute_digest(runtime, adapter, loader)
        _caches[runtime.model][_make_key(adapter, loader, 0)] = digest, adapter.spec, features


def pop_features(runtime: Runtime, adapter: ModelAdapter, loader: SequentialLoader, seed: int) -> FeatureSet | None:
    """Remove and return the cached features for these arguments, or None if absent or the model has changed."""
    if (entry := _caches.get(runtime.model, {}).pop(_make_key(adapter, loader, seed), None)) is None:
        return None
    digest, spec, features = entry
    if not set(adapter.spec.layers) <= set(spec.layers) or digest != _compute_digest(runtime, adapter, loader):
        return None
    return features.select_layers(adapter.spec.layer_names)
