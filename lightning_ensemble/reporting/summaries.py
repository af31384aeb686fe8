"""The text summaries that the callbacks and audits print."""

import statistics
from collections.abc import Iterator, Mapping, Sequence

from lightning_ensemble.auditing.findings import SplitCounts
from lightning_ensemble.auditing.sample_table import LabelTable, SampleTable
from lightning_ensemble.filters.probes import Probes
from lightning_ensemble.filters.results import Stage, ValidationScores
from lightning_ensemble.filters.stacked_ensemble import StackedEnsemble
from lightning_ensemble.functional.spectral import BOUNDARY

_STAGES: dict[Stage, str] = {
    "head": "+ probes",
    "sources": "+ inner layers",
    "scaling": "+ per-label scaling",
    "tta": "+ TTA",
}


def format_filter_summary(members: Sequence[StackedEnsemble]) -> str:
    """Format a summary of the fitted filters and their validation metrics. `members` has one entry per classifier."""
    first = members[0]
    title = f"Filter training: {first.settings.versions} probes on the input of {first.spec.feature_layer!r}"
    if len(members) > 1:
        title += f", for each of {len(members)} members (the metrics are their means)"
    lines = [f"{title}.", *_format_validation_table(members)]
    messages = [[*_describe_stages(member), *member.results.messages] for member in members]
    for line in dict.fromkeys(line for member_messages in messages for line in member_messages):
        numbers = [str(number) for number, member_messages in enumerate(messages, 1) if line in member_messages]
        lines.append(line if len(numbers) == len(members) else f"Member {', '.join(numbers)}: {line}")
    if first.class_weights is not None:
        description = first.spec.task.metrics.describe_class_weights(first.class_weights)
        lines.append(f"The class weights of {_describe_origins(first.results.weight_origins)} are kept: {description}.")
    if all(member.is_base_model for member in members):
        lines.append("Held-out data shows no clear gain, so the predictions are the base model's.")
    elif all(member.is_only_calibrated for member in members):
        lines.append("Stacking did not clearly improve on the calibrated base model, so that model is used.")
    return "\n".join(lines)


def _describe_origins(origins: Sequence[str]) -> str:
    if "predictions" in origins:
        return "the model's predictions"
    return "your " + " and ".join(origins).replace("class_weight", "`class_weight`")


def _describe_stages(member: StackedEnsemble) -> Iterator[str]:
    if names := list(member.named_sources)[1:]:
        yield f"Stacking also uses the logit sources {', '.join(map(repr, names))}."
    if (tta := member.tta) is not None:
        yield f"Test-time augmentation applies below a confidence of {tta.threshold:.0%}: {', '.join(tta.names)}."


def _get_stage_scores(stage: Stage, validation: ValidationScores) -> dict[str, float]:
    """Return the metrics after `stage` or, if the member lacks that stage, after its latest preceding stage."""
    stages = list(_STAGES)
    return next(validation.stages[name] for name in stages[stages.index(stage) :: -1] if name in validation.stages)


def _format_validation_table(members: Sequence[StackedEnsemble]) -> list[str]:
    validations = [member.results.validation for member in members if member.results.validation is not None]
    if not validations:
        return ["There is no validation data, so the predictions are not calibrated. Pass a validation loader."]
    titles = dict(_STAGES)
    if any(not isinstance(source, Probes) for member in members for source in member.sources):
        titles["sources"] = "+ logit sources"
    rows = {"Base model": [validation.base for validation in validations]}
    stages = [stage for stage in _STAGES if any(stage in validation.stages for validation in validations)]
    if len(stages) > 1:
        rows |= {titles[stage]: [_get_stage_scores(stage, each) for each in validations] for stage in stages}
    rows["Ensemble"] = [validation.ensemble for validation in validations]
    columns = members[0].spec.task.metrics.summary_columns
    lines = [f"{'Validation, held out':<20}" + "".join(f"{heading:>19}" for _, heading, _ in columns)]
    for title, scores in rows.items():
        cells = (f"{statistics.fmean(each[name] for each in scores):>19{spec}}" for name, _, spec in columns)
        lines.append(f"{title:<20}" + "".join(cells))
    return lines


def get_round_metric(rounds: Sequence[Mapping[str, float]]) -> str | None:
    """Return the validation metric to show: the average precision if `rounds` have it, or else their first one."""
    names = [name.removeprefix("val_") for name in rounds[-1] if name.startswith("val_")]
    return "average_precision" if "average_precision" in names else next(iter(names), None)


def format_boundary_summary(
    samples: SampleTable, validation: LabelTable | None, rounds: Sequence[dict[str, float]], kept_round: int | None
) -> str:
    """Format each round's results, the kept round, and the numbers of label issues and boundary samples."""
    lines = []
    if kept_round is not None:
        name = get_round_metric(rounds)
        for number, metrics in enumerate(rounds, 1):
            score = f", validation {name.replace('_', ' ')} {metrics['val_' + name]:.2%}" if name else ""
            lines.append(f"Round {number}: {metrics['left_out']:.0f} samples excluded by each member{score}.")
        reason = "" if name else ", the last, since there is no validation data"
        lines.append(f"The ensemble is that of round {kept_round}{reason}.")
    issues, boundary = int(samples.suspect.sum()), int((samples.subset == BOUNDARY).sum())
    lines.append(f"Label issues: {issues} of {len(samples)} training samples. {boundary} samples are on the boundary.")
    if validation is not None:
        lines.append(f"Label issues: {int(validation.suspect.sum())} of {len(validation)} validation samples.")
    return "\n".join(lines)


def format_audit_summary(warnings: Sequence[str], counts: Sequence[SplitCounts], predictor: str) -> str:
    """Format the `warnings`, each split's counts, and `predictor`'s accuracy with and without the leaked samples."""
    headings = ("Samples", "Label issues", "Outliers", "Duplicates", "Leaked")
    lines = [*warnings, f"{'':<12}" + "".join(f"{heading:>16}" for heading in headings)]
    lines += [f"{row.split.capitalize():<12}" + "".join(f"{count:>16,}" for count in row[1:6]) for row in counts]
    lines += [
        f"The {row.split} accuracy of {predictor} is {row.accuracy:.2%}, "
        f"and {row.accuracy_unleaked:.2%} without the leaked samples."
        for row in counts
        if 0 < row.leaked < row.samples
    ]
    return "\n".join(lines)
