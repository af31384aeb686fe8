"""The result of a fit: one module from a `ModelOutput` to the ensemble's log-probabilities or log-odds."""

import copy
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Self, cast

import torch
from torch import Tensor, nn

from lightning_ensemble.adapters.base import ModelOutput
from lightning_ensemble.adapters.spec import HEAD_INPUT, ModelSpec
from lightning_ensemble.filters import closed_form, trees  # noqa: F401 (registers the recipes' sources for loading)
from lightning_ensemble.filters.paper_probes import PaperProbes
from lightning_ensemble.filters.probes import Probes
from lightning_ensemble.filters.results import FitResults
from lightning_ensemble.filters.settings import FilterSettings
from lightning_ensemble.filters.sources import LogitSource, SourceOutput, deserialize_source
from lightning_ensemble.filters.stacker import BASE_MODEL, Stacker
from lightning_ensemble.filters.tta import Transform, TTARunner, TTASettings, check_signatures, resolve_transforms
from lightning_ensemble.functional.filters import make_tied_response_matrix
from lightning_ensemble.functional.labels import ClassMerger
from lightning_ensemble.functional.multilabel import LabelScaling
from lightning_ensemble.functional.stacking import apply_class_mask, average_tta_logits
from lightning_ensemble.serialization.schemas import deserialize, serialize
from lightning_ensemble.tasks import Task
from lightning_ensemble.uncertainty.ood import OODInputs, OODScorer
from lightning_ensemble.utilities.errors import UnsupportedSetupError


def get_head_source_class(settings: FilterSettings) -> type[Probes]:
    """Return the class of the probes on the head's features."""
    return PaperProbes if settings.is_paper_variant else Probes


def _get_merged_task(task: Task, kept_classes: Tensor | None) -> Task:
    return task if kept_classes is None else task.from_num_outputs(len(kept_classes) + 1)


class StackedEnsemble(nn.Module):
    """The logit sources, the `Stacker` and the OOD scorer of one classifier. Call `bind_model` before inference.

    Args:
        spec: The model's head, and the layers that the sources read.
        settings: The requested settings.
        sources: The probes on the head's features, followed by any other sources.
        class_weights: The `(classes,)` weights of the user's training, or None if they are uniform.
        kept_classes: The present classes, if many are absent. The sources and the stacker then merge the absent ones.

    Attributes:
        task: The task of the sources and the stacker, in which any absent classes are merged.
        tta: The test-time augmentation (TTA) transforms and confidence threshold, if any transform was selected.
        augments_all_rows: Whether TTA runs on every row, which gives the same result more slowly.
    """

    class_weights: Tensor | None
    probe_offset: Tensor | None
    output_offset: Tensor | None

    def __init__(
        self,
        spec: ModelSpec,
        settings: FilterSettings,
        sources: Iterable[LogitSource],
        class_weights: Tensor | None = None,
        kept_classes: Tensor | None = None,
    ) -> None:
        super().__init__()
        self.spec, self.settings, self.task = spec, settings, _get_merged_task(spec.task, kept_classes)
        self.sources = nn.ModuleList(sources)
        self.stacker = Stacker({BASE_MODEL: torch.ones(1)})
        self.ood_scorer: OODScorer | None = None
        self.tta: TTASettings | None = None
        self.results = FitResults()
        self.transforms: dict[str, Transform] = {}
        self.augments_all_rows = False
        self.merges_classes = kept_classes is not None
        self.register_buffer("class_weights", class_weights)
        if kept_classes is not None:
            merger = ClassMerger.from_kept_classes(kept_classes, spec.task.num_classes)
            class_weights = None if class_weights is None else merger.merge_weights(class_weights)
            for name, indices in merger._asdict().items():
                self.register_buffer(f"merger_{name}", indices)
        offsets = self.task.calibrator.get_logit_offsets(class_weights)
        self.register_buffer("probe_offset", offsets.probes, persistent=False)
        self.register_buffer("output_offset", offsets.output, persistent=False)

    @property
    def named_sources(self) -> dict[str, LogitSource]:
        return {source.name: source for source in cast("Iterable[LogitSource]", self.sources)}

    @property
    def head(self) -> Probes:
        """The probes on the head's features."""
        return cast(Probes, self.sources[0])

    @property
    def merger(self) -> ClassMerger | None:
        """The mapping from the model's classes to those of `task`, if they differ."""
        if not self.merges_classes:
            return None
        return ClassMerger(*(getattr(self, f"merger_{name}") for name in ClassMerger._fields))

    @property
    def device(self) -> torch.device:
        return self.stacker.weights.device

    @property
    def is_only_calibrated(self) -> bool:
        """Whether the predictions are only the calibrated base model's, without any source or TTA."""
        return not self.stacker.source_names and self.tta is None

    @property
    def is_base_model(self) -> bool:
        """Whether the predictions equal the base model's, without even temperature scaling."""
        return self.is_only_calibrated and self.stacker.scaling is None and bool(self.stacker.weights == 1)

    def bind_model(self, model: nn.Module, device: torch.device) -> Self:
        """Return a copy on `device` for inference with `model`, with the functions of the TTA transforms."""
        with torch.inference_mode(False):
            # The settings hold any user-defined transforms, which need not be copyable.
            shared_objects = {id(self.settings): self.settings, id(self.results): self.results}
            ensemble = copy.deepcopy(self, shared_objects)
            for source in ensemble.named_sources.values():
                source.attach_model(model, self.spec, self.settings)
            if self.tta is not None:
                ensemble.transforms = resolve_transforms(self.tta.names, self.settings.named_views())
                check_signatures(ensemble.transforms, self.tta.signatures or {})
            return ensemble.to(device)

    def release_model(self) -> Self:
        """Move to the CPU, and keep only the state of the sources that is saved. This undoes `bind_model` in place."""
        with torch.inference_mode(False):
            states = [source.serialize() for source in self.cpu().named_sources.values()]
            self.sources = nn.ModuleList(deserialize_source(state, self.task) for state in states)
        return self

    def _merge_classes(self, output: ModelOutput) -> ModelOutput:
        """Return `output` with the classes of `task`. During fitting, the cached outputs are already merged."""
        if (merger := self.merger) is None or output.logits.shape[1] == self.task.num_classes:
            return output
        masked = None if output.masked is None else merger.merge_masks(output.masked)
        return replace(output, logits=merger.merge_logits(output.logits), masked=masked)

    def _split_merged_class(self, logits: Tensor, output: ModelOutput) -> Tensor:
        if (merger := self.merger) is None or output.logits.shape[1] == self.task.num_classes:
            return logits
        return merger.split_merged_class(logits, output.logits)

    def _get_base_logits(self, output: ModelOutput) -> Tensor:
        output = self._merge_classes(output)
        logits = output.logits if output.masked is None else output.logits.masked_fill(output.masked, 0)
        return self.task.to_logits(logits)

    def _run_sources(self, output: ModelOutput, names: Collection[str] | None = None) -> dict[str, SourceOutput]:
        """Run the sources in `names`, or all of them."""
        if missing_layers := [layer.name for layer in self.spec.layers if layer.name not in output.layers]:
            raise UnsupportedSetupError(
                f"The filters read the inner layers {missing_layers}, which did not run once, on the same rows, before "
                "this call of the head. Fit the filters with `FilterSettings(layers=())` to use the head alone."
            )
        # `forward` is called directly: the overhead of `nn.Module.__call__` equals one of these small operations.
        return {
            name: source.forward(output)
            for name, source in self.named_sources.items()
            if names is None or name in names
        }

    def _concatenate_inputs(self, output: ModelOutput, source_logits: Sequence[Tensor]) -> Tensor:
        base = self._get_base_logits(output).unsqueeze(1)
        if (offset := self.output_offset) is not None:
            base = base - offset
        if (offset := self.probe_offset) is not None:
            source_logits = [logits + offset for logits in source_logits]
        inputs, dtype = torch.cat([base, *source_logits], 1), self.stacker.weights.dtype
        return inputs if inputs.dtype == dtype else inputs.to(dtype)

    def compute_inputs(self, output: ModelOutput) -> Tensor:
        """Return the `(batch, columns, classes)` logits of the base model and of every source."""
        return self._concatenate_inputs(output, [result.logits for result in self._run_sources(output).values()])

    def _stack_sources(self, output: ModelOutput, results: Mapping[str, SourceOutput]) -> Tensor:
        source_logits = [results[name].logits for name in self.stacker.source_names]
        return self.stacker.forward(self._concatenate_inputs(output, source_logits))

    def compute_logits(self, output: ModelOutput) -> Tensor:
        """Return the stacked `(batch, classes)` logits, before masking and TTA."""
        return self._stack_sources(output, self._run_sources(output, self.stacker.column_counts))

    def _finalize_logits(self, logits: Tensor, output: ModelOutput, tta_runner: TTARunner | None) -> Tensor:
        """Apply TTA to the low-confidence rows of `logits`, and restore the classes and masks of `output`."""
        if tta_runner is not None and self.tta is not None and tta_runner.can_repeat(output):
            class_mask = self.task.get_class_mask(self._merge_classes(output).masked)
            is_uncertain = self.task.compute_confidence(apply_class_mask(logits, class_mask)) < self.tta.threshold
            selected_rows = None if self.augments_all_rows else is_uncertain
            tta_logits = tta_runner.compute_logits(output, selected_rows, self.compute_logits, self.task.num_classes)
            logits = average_tta_logits(logits, tta_logits, is_uncertain)
        if (offset := self.output_offset) is not None:
            logits = logits + offset
        return self.task.restore_masks(self._split_merged_class(logits, output), output.logits, output.masked)

    def forward(self, output: ModelOutput, tta_runner: TTARunner | None = None) -> Tensor:
        """Return normalized `(batch, classes)` logits. With `tta_runner`, apply TTA to the low-confidence samples."""
        return self._finalize_logits(self.compute_logits(output), output, tta_runner)

    def build_ood_inputs(self, output: ModelOutput, results: Mapping[str, SourceOutput] | None = None) -> OODInputs:
        """Return the inputs of OOD scoring for `output`, from the sources' `results` if they have run."""
        results = results or self._run_sources(output)
        results = {name: results[name] for name, source in self.named_sources.items() if source.has_filters}
        return OODInputs(
            self._get_base_logits(output).to(self.stacker.weights.dtype),
            {name: self.task.to_log_responses(result.logits[:, -1]) for name, result in results.items()},
            {name: result.projected for name, result in results.items() if result.projected is not None},
        )

    def compute_inlier_score(self, output: ModelOutput) -> Tensor:
        """Return the `(batch,)` inlier score, the similarity of each input to the training set."""
        assert self.ood_scorer is not None
        return self.ood_scorer(self.build_ood_inputs(output))

    def predict_with_inlier_score(
        self, output: ModelOutput, tta_runner: TTARunner | None = None
    ) -> tuple[Tensor, Tensor]:
        """Return the result of `forward` and the `(batch,)` inlier score, from a single run of the sources."""
        assert self.ood_scorer is not None
        results = self._run_sources(output)
        logits = self._finalize_logits(self._stack_sources(output, results), output, tta_runner)
        return logits, self.ood_scorer(self.build_ood_inputs(output, results))

    def compute_scores(self, output: ModelOutput) -> Tensor:
        """Return the decision-rule scores of each probe on the head's features, `(batch, probes, classes)`."""
        scores = self.head.compute_scores(output, self.head.compute_hidden(output)[1])
        return self._split_merged_class(scores.log(), output).exp() if self.merges_classes else scores

    def compute_responses(self, output: ModelOutput) -> Tensor:
        """Return each filter's softmax on the head's features, `(batch, probes, filters, classes)`."""
        if self.merges_classes:
            return make_tied_response_matrix(self.compute_scores(output))
        return self.head.compute_responses(output, self.head.compute_hidden(output)[1])

    def compute_probe_probabilities(self, output: ModelOutput) -> Tensor:
        """Return the head probes' unfiltered `(batch, probes, classes)` probabilities, class-weighted and masked."""
        logits = self._run_sources(output, [HEAD_INPUT])[HEAD_INPUT].logits[:, :-1]
        for offset in (self.probe_offset, self.output_offset):
            logits = logits if offset is None else logits + offset
        logits = self._split_merged_class(logits, output)
        if output.masked is not None and output.masked.shape[1] == logits.shape[2]:
            logits = logits.masked_fill(output.masked[:, None], torch.finfo(logits.dtype).min)
        return self.task.to_probabilities(logits)

    def serialize(self) -> dict[str, Any]:
        """Return the state as primitive values and tensors, which load with `weights_only=True`."""
        return {
            "spec": serialize(self.spec),
            "settings": serialize(self.settings.plain()),
            "sources": [source.serialize() for source in self.named_sources.values()],
            "class_weights": self.class_weights,
            "kept_classes": self.merger and self.merger.kept,
            "weights": self.stacker.named_weights,
            "scaling": self.stacker.scaling,
            "tta": serialize(self.tta),
            "ood": self.ood_scorer and self.ood_scorer.serialize(),
            "results": serialize(self.results),
        }

    @classmethod
    def deserialize(cls, state: Mapping[str, Any]) -> Self:
        """Rebuild the ensemble from a result of `serialize` in the current format."""
        spec, settings = deserialize(ModelSpec, state["spec"]), deserialize(FilterSettings, state["settings"])
        task = _get_merged_task(spec.task, state["kept_classes"])
        with torch.inference_mode(False):
            sources = [deserialize_source(source, task) for source in state["sources"]]
            ensemble = cls(spec, settings, sources, state["class_weights"], state["kept_classes"])
            scaling = None if state["scaling"] is None else LabelScaling(*state["scaling"])
            ensemble.stacker = Stacker(state["weights"], scaling)
            ensemble.ood_scorer = state["ood"] and OODScorer.deserialize(state["ood"])
        ensemble.tta = state["tta"] and deserialize(TTASettings, state["tta"])
        ensemble.results = deserialize(FitResults, state["results"])
        return ensemble
