"""The last layers of a user's model, as a network that can run with substituted weights."""

from itertools import takewhile

import torch
from torch import Tensor, fx, nn

from lightning_ensemble.adapters.spec import ModelSpec
from lightning_ensemble.utilities.errors import UnsupportedSetupError
from lightning_ensemble.utilities.isolation import make_frozen_copy
from lightning_ensemble.utilities.layers import get_named_layers

Weights = dict[str, Tensor]


class _ShallowTracer(fx.Tracer):
    """Traces only into the modules that contain `ends`, so that control flow in other modules cannot fail the trace."""

    def __init__(self, *ends: str) -> None:
        super().__init__()
        self.ends = ends

    def is_leaf_module(self, m: nn.Module, module_qualified_name: str) -> bool:
        return not any(end.startswith(f"{module_qualified_name}.") for end in self.ends)


def _extract_subgraph(owner: nn.Module, first: str, last: str) -> fx.GraphModule:
    """Return the subgraph from the input of the layer `first` to the input of the layer `last`."""
    calls = {
        node.target: node
        for node in reversed(_ShallowTracer(first, last).trace(owner).nodes)
        if node.op == "call_module"
    }
    graph = fx.Graph()
    copies = {calls[first].all_input_nodes[0]: graph.placeholder("features")}

    def copy_node(node: fx.Node) -> fx.Node:
        if node not in copies:
            if node.op == "placeholder":
                raise ValueError("a branch goes around it")
            copies[node] = graph.node_copy(node, copy_node)
        return copies[node]

    graph.output(copy_node(calls[last].all_input_nodes[0]))
    return fx.GraphModule(owner, graph)


def _trace_body(layers: dict[str, nn.Module], spec: ModelSpec) -> nn.Module:
    if spec.feature_layer == spec.head:
        return nn.Identity()
    parents = zip(spec.feature_layer.split(".")[:-1], spec.head.split(".")[:-1], strict=False)
    common_prefix = [name for name, _ in takewhile(lambda pair: pair[0] == pair[1], parents)]
    first, last = (".".join(name.split(".")[len(common_prefix) :]) for name in (spec.feature_layer, spec.head))
    try:
        return _extract_subgraph(layers[".".join(common_prefix)], first, last)
    except Exception as error:
        raise UnsupportedSetupError(
            f"The layers from {spec.feature_layer!r} to {spec.head!r} cannot be run by themselves: {error!r}. "
            "Name another layer with `depth=`, or use `start='fresh'`."
        ) from error


def _map_weight_copies(module: nn.Module, weights: Weights, features: Tensor) -> Tensor:
    """Run `module` with each copy of `weights`, in a loop: some PyTorch releases cannot save an exported `vmap`."""
    outputs = []
    for tensors in zip(*weights.values(), strict=True):
        copy_weights = dict(zip(weights, tensors, strict=True))
        outputs.append(torch.func.functional_call(module, copy_weights, (features,)))
    return torch.stack(outputs)


class Tail(nn.Module):
    """A copy of the layers from `spec.feature_layer` to the head, in evaluation mode."""

    def __init__(self, model: nn.Module, spec: ModelSpec) -> None:
        super().__init__()
        layers = get_named_layers(make_frozen_copy(model).float())
        head = layers[spec.head]
        if not isinstance(head, nn.Linear):
            raise UnsupportedSetupError(
                f"Retraining the model's own layers needs a linear head, but {spec.head!r} is a "
                f"{type(head).__name__}. Use `start='fresh'`."
            )
        self.body = _trace_body(layers, spec)
        # A single logit is expanded to two, and a head without a bias gets a zero bias.
        self.head = nn.utils.skip_init(nn.Linear, head.in_features, spec.task.num_classes, device=head.weight.device)
        self.head.requires_grad_(False).weight.zero_()[-spec.num_outputs :] = head.weight
        self.head.bias.zero_()[-spec.num_outputs :] = 0 if head.bias is None else head.bias

    def forward(self, features: Tensor) -> Tensor:
        """Compute `(batch, classes)` logits from the feature layer's `(batch, ...)` input, with the model's weights."""
        return self.head(self.body(features))

    def replicate_weights(self, probe_count: int) -> Weights:
        """Return one copy of the weights for each of `probe_count` probes. Each tensor is `(probes, 1, ...)`."""
        return {
            name: weight.expand(probe_count, 1, *weight.shape).contiguous().clone()
            for name, weight in self.named_parameters()
        }

    def run_training_copies(self, weights: Weights, features: Tensor) -> Tensor:
        """Compute `(probes, copies, batch, classes)` logits from `(probes, batch, ...)` features, for training."""

        def run_copy(one_copy: Weights, inputs: Tensor) -> Tensor:
            return torch.func.functional_call(self, one_copy, (inputs,))

        return torch.vmap(torch.vmap(run_copy, in_dims=(0, None)))(weights, features)

    def compute_hidden(self, weights: Weights, features: Tensor) -> Tensor:
        """Return the `(probes, width, batch)` input of each probe's head, for `(batch, ...)` features."""
        body_weights = {
            name.removeprefix("body."): weight[:, 0] for name, weight in weights.items() if name.startswith("body.")
        }
        if not body_weights:
            return self.body(features).T[None]
        return _map_weight_copies(self.body, body_weights, features).mT

    def compute_logits(self, weights: Weights, features: Tensor) -> Tensor:
        """Compute `(probes, copies, batch, classes)` logits from `(batch, ...)` features shared by all probes."""
        flat_weights = {name: weight.flatten(0, 1) for name, weight in weights.items()}
        return _map_weight_copies(self, flat_weights, features).unflatten(0, weights["head.bias"].shape[:2])
