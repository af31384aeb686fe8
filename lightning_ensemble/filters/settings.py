"""The settings that select a variant of filter training."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, Self, get_args

from lightning_ensemble.filters.tta import BUILT_IN_TRANSFORMS, Transform, get_transform_name, is_custom
from lightning_ensemble.serialization.schemas import define_schema

Start = Literal["fresh", "permuted", "base"]
Form = Literal["tied", "sampled"]
Preparation = Literal[1, 2]
Rule = Literal["maximum", "positive", "experts"]

_CHOICES = {
    "start": get_args(Start),
    "form": get_args(Form),
    "preparation": get_args(Preparation),
    "rule": get_args(Rule),
}


def _normalize_sequence(value: object) -> Any:
    """Convert `value` to a tuple or "auto". None and False become `()`, True becomes "auto", and one item a 1-tuple."""
    if value is None or value is False:
        return ()
    if value is True or value == "auto":
        return "auto"
    # An `nn.Sequential` is iterable, but is a single transform.
    is_collection = isinstance(value, Iterable) and not isinstance(value, str) and not callable(value)
    return tuple(value) if isinstance(value, Iterable) and is_collection else (value,)


@define_schema(
    "versions",
    "start",
    "partition",
    "reaugment",
    "form",
    "preparation",
    "depth",
    "rule",
    "blend",
    "width",
    "steps",
    "filter_steps",
    "batch_size",
    "lr",
    "seed",
    "layers",
    "views",
    "cautious",
)
@dataclass(frozen=True)
class FilterSettings:
    """Selects the variant of filter training that `FilterTrainingCallback` runs.

    A probe (a "version" in the paper) is a classifier on the base model's features. Each probe has one filter per
    class, which is a head that specializes in that class. The defaults select this package's method, and
    `FilterSettings.paper()` selects the paper's.

    Args:
        versions: The number of probes, each with its own set of filters.
        start: The probe initialization. "fresh": a new small network, trained on noisy features. "permuted": the
            model's last layers, retrained on permuted classes. "base": the unchanged model.
        partition: Whether each probe trains on a disjoint subset of the training set.
        reaugment: Whether to extract features once per probe, so that each gets a different random augmentation.
        form: "tied" is one logistic unit per class. "sampled" is a full softmax per class, trained on shuffled labels.
        preparation: For sampled filters, 1 shuffles the labels once and 2 shuffles them every epoch.
        depth: The layers that the filters retrain: "head", the name of the first retrained layer, or "all".
        rule: The decision rule: "maximum" response, "positive" indication, or pairwise "experts" for competing classes.
        blend: Whether to stack the filters with the base model and the unfiltered probes, and calibrate. If False, only
            the decision rule is used.
        width: The number of hidden units of a "fresh" probe.
        steps: The number of training steps per probe. The default grows with the dataset size.
        filter_steps: The number of training steps of the filters. The default is one sixth of `steps`.
        batch_size: The batch size for permuted probes and sampled filters.
        lr: The Adam learning rate for permuted probes and sampled filters.
        seed: The seed of all random operations.
        layers: The inner layers that also get probes: "auto" to select a few, module names, or `()` for the head only.
            A layer that does not improve the validation loss is dropped.
        views: The test-time augmentation (TTA) transforms for low-confidence inputs. "auto" tries "mirrored", "shifted"
            and "mirrored and shifted" on images, if there is validation data. Otherwise, pass such names, functions
            that transform a `(batch, ...)` input, or `()` to disable TTA.
        cautious: Whether to use only validation data as evidence, without cross-validation on the training set. "auto"
            then adds no layers or TTA transforms. This saves time if the base model is already an ensemble.
    """

    # One probe for each of the noise levels in probes.py.
    versions: int = 4
    start: Start = "fresh"
    partition: bool = False
    reaugment: bool = False
    form: Form = "tied"
    preparation: Preparation = 1
    depth: str = "head"
    rule: Rule = "maximum"
    blend: bool = True
    width: int = 384
    steps: int | None = None
    filter_steps: int | None = None
    batch_size: int = 100
    lr: float = 1e-4
    seed: int = 0
    layers: Literal["auto"] | Sequence[str] = "auto"
    views: Literal["auto"] | Sequence[str | Transform] = "auto"
    cautious: bool = False

    def __post_init__(self) -> None:
        self._check_layers_and_views()
        for name, choices in _CHOICES.items():
            if getattr(self, name) not in choices:
                raise ValueError(f"Expected `{name}` to be one of {choices}, but got {getattr(self, name)!r}.")
        for name in ("versions", "width", "steps", "filter_steps", "batch_size"):
            value = getattr(self, name)
            if value is not None and (not isinstance(value, int) or value < 1):
                raise ValueError(f"Expected `{name}` to be a positive integer, but got {value!r}.")
        if self.depth != "head" and (self.start == "fresh" or self.form == "tied" or self.rule == "experts"):
            raise ValueError(
                f"`depth={self.depth!r}` retrains the model's own layers, so it needs `form='sampled'`, a `start` of "
                "'base' or 'permuted', and a `rule` other than 'experts'. `FilterSettings.paper(depth=...)` has these."
            )

    def _check_layers_and_views(self) -> None:
        layers, transforms = _normalize_sequence(self.layers), _normalize_sequence(self.views)
        # The dataclass is frozen, so `setattr` would raise.
        vars(self).update(layers=layers, views=transforms)
        if layers != "auto":
            if not all(isinstance(name, str) for name in layers) or len(set(layers)) < len(layers):
                raise ValueError(f"Expected `layers` to be 'auto' or different names of modules, but got {layers!r}.")
            if layers and not self.is_extensible:
                raise ValueError("`layers` needs `start='fresh'`, `blend=True` and `cautious=False`.")
        for transform in () if transforms == "auto" else transforms:
            if not (
                callable(transform)
                or (isinstance(transform, str) and (transform in BUILT_IN_TRANSFORMS or is_custom(transform)))
            ):
                raise ValueError(
                    f"Expected each of `views` to be a function or in {list(BUILT_IN_TRANSFORMS)}, "
                    f"but got {transform!r}."
                )

    @property
    def is_extensible(self) -> bool:
        """Whether "auto" adds inner layers and TTA transforms. The paper's variants are not extended."""
        return self.start == "fresh" and self.blend and not self.cautious

    @property
    def needs_response_matrix(self) -> bool:
        """Whether the filters need a `(classes, classes)` matrix per sample, and not only their own class's output."""
        return self.form == "sampled" or self.rule != "maximum"

    @property
    def is_paper_variant(self) -> bool:
        """Whether any of the paper's variants of the head's probes is selected."""
        return self.start != "fresh" or self.partition or self.reaugment or self.needs_response_matrix

    def named_views(self) -> dict[str, Transform | None]:
        """Return the candidate TTA transforms by name. A user-defined one is None in settings loaded from a file."""
        if self.views == "auto":
            return dict(BUILT_IN_TRANSFORMS)
        return {
            get_transform_name(transform, index): BUILT_IN_TRANSFORMS.get(transform)
            if isinstance(transform, str)
            else transform
            for index, transform in enumerate(self.views)
        }

    def plain(self) -> Self:
        """Return serializable settings, with each TTA function replaced by its name."""
        return self if self.views == "auto" else replace(self, views=tuple(self.named_views()))

    @classmethod
    def paper(cls, **changes: Any) -> Self:
        """Return the paper's settings: ten permuted probes with sampled filters, 10,000 steps each, and no stacking.

        Args:
            **changes: The fields to override.

        Returns:
            The paper's settings with `changes` applied.

        Example:
            >>> FilterSettings.paper(versions=3).start
            'permuted'
        """
        paper = cls(versions=10, start="permuted", form="sampled", blend=False, steps=10_000, filter_steps=10_000)
        return replace(paper, **changes)
