"""Capture of several layers, for one call and for a dataset."""

import subprocess
import sys

import pytest
import torch
from torch import nn
from torch.utils.data import SubsetRandomSampler

from lightning_ensemble.adapters.base import suspend_recording
from lightning_ensemble.adapters.factory import AdapterOptions, create_adapter
from lightning_ensemble.adapters.pooling import LayerSpec
from lightning_ensemble.adapters.runtime import Runtime
from lightning_ensemble.adapters.spec import ModelSpec
from lightning_ensemble.adapters.tracing.capture import capture_call
from lightning_ensemble.adapters.tracing.tape import Tape, TapeHooks
from lightning_ensemble.data.sequential import make_sequential_loader
from lightning_ensemble.features.extraction import extract_features
from lightning_ensemble.tasks import Multiclass
from tests.helpers import FEATURE_COUNT, has_hooks, make_blobs, make_loader

LAYERS = (LayerSpec("1", "map"), LayerSpec("4"))


def make_network():
    layers = [nn.Unflatten(1, (1, FEATURE_COUNT)), nn.Conv1d(1, 5, 3), nn.ReLU(inplace=True), nn.Flatten()]
    return nn.Sequential(*layers, nn.Linear(20, 8), nn.ReLU(), nn.Linear(8, 3)).eval().requires_grad_(False)


def test_a_feature_set_has_each_named_layer_of_each_sample():
    model, (inputs, labels), indices = make_network(), make_blobs(90), torch.arange(10, 80)
    runtime = Runtime(model, False)
    data = make_sequential_loader(make_loader(inputs, labels, sampler=SubsetRandomSampler(range(10, 80))))
    adapter = create_adapter(runtime, model, data, AdapterOptions()).with_layers(LAYERS)
    features = extract_features(runtime, adapter, data, "")
    assert torch.equal(features.sample_ids, indices) and torch.equal(features.labels, labels[indices])
    torch.testing.assert_close(features.layers["1"].local, model[:2](inputs[indices]).mean(2))
    torch.testing.assert_close(features.layers["4"].local, model[:5](inputs[indices]))
    torch.testing.assert_close(features.head_input.local, model[:4](inputs[indices]))
    torch.testing.assert_close(features.gather_output(torch.tensor([3])).logits, model(inputs[13:14]))
    assert not has_hooks(model)


def test_nested_call_is_captured_separately():
    model, inputs, nested_outputs = make_network(), make_blobs(7)[0], []
    hooks = TapeHooks(model, ModelSpec("6", "4", Multiclass(3), layers=LAYERS))

    def run_nested_call(node, tensor):
        if node.function is None:
            with suspend_recording():
                nested_outputs.append(capture_call(hooks, lambda: model(inputs.flip(1))))

    tape = Tape(hooks, run_nested_call)
    with tape.record_operations():
        model(inputs)
    (head,) = tape.heads
    torch.testing.assert_close(head.layers["4"], model[:5](inputs))
    torch.testing.assert_close(nested_outputs[0].layers["4"], model[:5](inputs.flip(1)))
    torch.testing.assert_close(nested_outputs[0].logits, model(inputs.flip(1)))


@pytest.mark.slow
def test_import_does_not_configure_the_allocator():
    code = "from lightning_ensemble import *\n"
    code += "from lightning_ensemble.utilities.isolation import keep_freed_blocks as keep\n"
    subprocess.run([sys.executable, "-c", code + "assert keep.cache_info().misses == 0"], check=True)
