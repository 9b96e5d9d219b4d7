"""`ppap.evaluate`: target agreement, distribution metrics and sampling time over a sweep of strengths."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from importlib.util import find_spec
from numbers import Real
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from .. import api, argument_checks
from ..contracts.targets import Photo
from ..errors import InputError, PPAPError
from ..files import cache, fingerprint
from ..files.output_directory import OutputDirectory
from ..files.paths import collapse_home, escape_surrogates
from ..guidance.custom_loss import Loss
from ..guidance.guide import Guide
from ..guidance.strength import Strength, evaluate_strength
from ..hardware import isolate_torch_state
from ..outputs.request import check_arguments
from .judge import identify_model

if TYPE_CHECKING:
    from .report import Report

DEFAULT_IMAGE_COUNT = 50


@isolate_torch_state()
def evaluate(
    experts: api.GuideSource,
    target: Any = None,
    *,
    n: int | None = None,
    seed: int = 0,
    out: str | Path | None = None,
    strength: Strength = 1.0,
    loss: Loss | None = None,
    sweep: Sequence[float] = (0.5, 2.0),
    judge: Any = None,
    real: str | Path | None = None,
    extractor: Any = None,
    inception: str | Path | None = None,
    mask: Any = None,
    overwrite: bool = False,
    **sampling: Any,
) -> "Report":
    """Sample without guidance, at `strength` and at each strength of `sweep`, and score the images.

    Args:
        experts: Experts or their directory or hub id, a `Guide`, or a list of guides that act together.
        target: One target, or a list that is assigned round-robin. Without a target or a loss, the task
            selects targets.
        n: The number of images per strength, at least 4. Defaults to the length of a list of at least
            4 targets, and otherwise to 50.
        seed: The seed that all strengths share.
        out: The directory to write the report to.
        strength: The strength that `Report.guided` describes. It multiplies each guide's own. A list or a
            function is reported as strength 1, and `sweep` multiplies it.
        loss: Replaces `target`, as for `sample`.
        sweep: Additional strengths.
        judge: A backbone for the same task that scores the images. Defaults to the teacher. With several
            guides, a list with a backbone or None for each.
        real: A directory of reference images for the distribution metrics. Without it, `extractor` and
            `inception` compare with unguided images from another seed.
        extractor: A backbone whose features replace Inception's.
        inception: A file with Inception's weights.
        mask: For a map task, an image that is white where the target applies.
        overwrite: Whether to replace a different report in `out`.
        **sampling: Passed to `ppap.sample`, such as `steps`, `best_of` or `image`.

    Returns:
        The report, with metrics for each strength, guide and target.
    """
    if not (find_spec("torch_fidelity") and find_spec("matplotlib")):
        raise PPAPError('Evaluation needs an extra: pip install "ppap-framework[evaluate]"')
    from . import distribution_metrics, report
    from .distribution_metrics import MIN_IMAGE_COUNT, FeatureExtractor, ReferenceDistribution
    from .guide_evaluator import GuideEvaluator
    from .intervals import CONFIDENCE_LEVEL, flatten_estimates
    from .scoring import estimate_joint_satisfaction, score_images

    # Validate every argument before the first image is sampled.
    if n is not None and (not isinstance(n, int) or n < MIN_IMAGE_COUNT):
        raise InputError(f"n: expected an integer of at least {MIN_IMAGE_COUNT}, but got {n!r:.20}.")
    if sampling.get("only_satisfied"):
        raise InputError("evaluate measures the satisfied fraction, so it does not take only_satisfied.")
    check_arguments(n, seed, sampling.get("best_of", 1), sampling.get("prompt"), None, False)
    api.check_guide_arguments(target, strength, mask, loss)
    argument_checks.check_output_directory(out, report.JSON_FILE, overwrite)
    guide_strength, strength = (1.0, strength) if isinstance(strength, Real) else (strength, 1.0)
    if isinstance(sweep, str) or not isinstance(sweep, Iterable):
        sweep = [] if sweep is None else [sweep]
    strengths = sorted({0.0, *evaluate_strength([strength, *sweep], 0)})
    real_paths = [] if real is None else distribution_metrics.find_reference_images(real)
    guides = api.create_guides(experts, target, guide_strength, mask, loss)
    judges = _list_judges(judge, len(guides))
    n = n or _get_default_image_count(guides, MIN_IMAGE_COUNT)
    guides, uses_generated_targets = _add_default_targets(guides, n)
    plan = api.create_request(
        api.create_guides(guides, strength=strengths[-1]), n, seed, **sampling
    ).resolve_run()
    evaluators = [
        GuideEvaluator(guide, index, plan.resolved[index], judges[index], n, uses_generated_targets[index])
        for index, guide in enumerate(guides)
    ]
    hardware, size = plan.sampler.hardware, plan.resolved[0].teacher.image_size
    probe = torch.rand(2, 3, *size, generator=torch.Generator().manual_seed(0))
    content_ids = [fingerprint.hash_content(real_paths), *(e.identify_judge(probe) for e in evaluators)]
    feature_extractor = None
    if real_paths or extractor is not None or inception:
        feature_extractor = FeatureExtractor(extractor, inception, hardware)
        content_ids.append(identify_model(feature_extractor.model, feature_extractor(probe)[0]))
    data: dict[str, Any] = {
        **evaluators[0].describe_scoring(),
        "n": n,
        "seed": seed,
        "strength": evaluate_strength(strength, 0)[0],
        "best_of": plan.best_of,
        "sampling": plan.recipe.sampling.model_dump(mode="json"),
        "confidence": CONFIDENCE_LEVEL,
        "extractor": feature_extractor and escape_surrogates(collapse_home(feature_extractor.name)),
        "reference": f"{len(real_paths)} real images" if real_paths else "other unguided images",
        "device": f"{hardware.device} in {hardware.precision}",
    }
    data["id"] = cache.compute_digest(data, plan.identity, strengths, content_ids)
    if out is not None:
        directory = OutputDirectory(Path(out).expanduser(), report.JSON_FILE, data["id"], overwrite)
        directory.check_writable(report.list_file_names(strengths))
    if feature_extractor and real_paths:
        reference_features = feature_extractor.extract_from_files(real_paths, size)

    # The unguided run provides the baseline, the judges' calibration and the default targets of a map task.
    options = {**sampling, "n": n, "seed": seed, "prior": plan.sampler.prior}
    unguided_options = {**options, "strength": 0, "best_of": 1}
    unguided = api.sample(guides, **unguided_options)
    for evaluator in evaluators:
        evaluator.use_unguided_images(unguided)
    guides, resolved = [e.guide for e in evaluators], [e.resolved for e in evaluators]
    unguided_scores = score_images(unguided, resolved, feature_extractor)

    reference = None
    if feature_extractor:
        height, width = unguided_scores[0].previews[0][0].shape[1:]
        if not real_paths:  # images with the same seed would be correlated with the guided ones
            independent = api.sample(guides, **{**unguided_options, "seed": seed ^ 1})
            reference_features = torch.cat([feature_extractor(rgb)[0] for _, rgb in independent.chunks()])
        elif (height, width) != size:  # the prior has an upsampler
            reference_features = feature_extractor.extract_from_files(real_paths, (height, width))
        reference = ReferenceDistribution(reference_features, feature_extractor.is_inception)

    has_several_guides = len(guides) > 1
    data |= evaluators[0].describe_experts() | {"runs": [], "targets": []}
    if has_several_guides:
        data["guides"] = [
            {"name": e.resolved.name, **e.describe_scoring(), **e.describe_experts()} for e in evaluators
        ]
    target_labels = [evaluator.list_target_labels() for evaluator in evaluators]
    grids = {}
    for run_strength in strengths:
        result, scores = unguided, unguided_scores
        if run_strength:
            result = api.sample(guides, strength=run_strength, **options)
            scores = score_images(result, resolved, feature_extractor)
        if run_strength == strength:
            requested_result = result
        estimates: dict[str, Any] = {}
        for index, evaluator in enumerate(evaluators):
            guide_estimates = scores[index].compute_estimates(unguided_scores[index], evaluator.groups)
            estimates |= {
                report.add_guide_suffix(key, index): value for key, value in guide_estimates.items()
            }
            for label, group in zip(target_labels[index], evaluator.groups, strict=True):
                row = {"strength": run_strength, "target": label, "n": len(group)}
                row |= {"guide": evaluator.resolved.name} if has_several_guides else {}
                row |= flatten_estimates(scores[index].compute_estimates(unguided_scores[index], [group]))
                data["targets"].append(row)
        if has_several_guides:
            estimates[report.JOINT_KEY] = estimate_joint_satisfaction(scores)
        if reference:
            estimates |= reference.compute_metrics(*scores[0].features)
        run = {
            "strength": run_strength,
            **flatten_estimates(estimates),
            "seconds_per_image": result.seconds / n,
        }
        data["runs"].append(run)
        footer = report.format_run_summary(data, run)
        grids[run_strength] = report.render_run_grid(resolved, scores, unguided_scores, footer)
    manifests = [guide.experts.manifest for guide in guides]
    evaluation_report = report.Report(data, requested_result, manifests, grids)
    if out is not None and not hardware.rank:
        evaluation_report.save(out, overwrite)
    return evaluation_report


def _list_judges(judge: Any, guide_count: int) -> list[Any]:
    if not guide_count:
        raise InputError("evaluate needs experts or at least one Guide.")
    if judge is None:
        return [None] * guide_count
    judges = list(judge) if isinstance(judge, list | tuple) else [judge]
    if len(judges) != guide_count:
        raise InputError(
            f"judge: expected a list with a backbone or None for each of the {guide_count} guides, "
            f"but got {len(judges)}."
        )
    return judges


def _get_default_image_count(guides: Sequence[Guide], min_image_count: int) -> int:
    target_count = max(len(guide.targets) for guide in guides)
    return target_count if target_count >= min_image_count else DEFAULT_IMAGE_COUNT


def _add_default_targets(guides: Sequence[Guide], image_count: int) -> tuple[list[Guide], list[bool]]:
    """Return the guides with their tasks' trial targets, and which got a placeholder for generated images."""
    placeholder = Photo(torch.rand(3, 8, 8, generator=torch.Generator().manual_seed(0)))
    completed = []
    for guide in guides:
        if not guide.has_objective:
            guide = replace(guide, target=guide.experts.task.trial_targets(image_count) or placeholder)
        completed.append(guide)
    return completed, [guide.target is placeholder for guide in completed]
