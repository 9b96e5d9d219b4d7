"""A request for images, whose arguments and targets are validated before any long computation."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from pydantic import Field

from .. import progress
from ..config import MAX_IMAGES, Recipe, Section, Seed, validate_settings
from ..contracts.prior import BasePrior
from ..contracts.targets import Not, Photo
from ..contracts.task import GuidanceTask
from ..errors import InputError, ModelError, PPAPError
from ..files.output_directory import OutputDirectory
from ..guidance.guide import Guide, ResolvedGuide
from ..guidance.strength import evaluate_strength
from ..guidance.targets import LazyTargets
from ..hardware import Hardware
from ..models import loading
from ..noise import create_generator
from ..sampling.editing import Edit
from ..sampling.sampler import Sampler
from ..sampling.scoring import call_task_metric
from . import execution
from .dataset_writer import RUN_RECORD_FILE, create_output_directory
from .result import Result
from .run import Run, map_distinct_indices
from .target_encoding import is_directory

DEFAULT_IMAGE_COUNT = 8
DEFAULT_MAX_ATTEMPTS = 100
MAX_BEST_OF = 1000


class _Arguments(Section):
    n: int | None = Field(ge=1, le=MAX_IMAGES)
    seed: Seed
    best_of: int = Field(ge=1, le=MAX_BEST_OF)
    prompt: str | list[str] | None
    only_satisfied: bool = False
    max_attempts: int | None = Field(default=None, ge=1)


def _validate_arguments(**values: Any) -> _Arguments:
    arguments = validate_settings(_Arguments, values)
    if arguments.prompt == []:
        raise InputError("The list of prompts is empty.")
    if arguments.max_attempts is not None and not arguments.only_satisfied:
        raise InputError("max_attempts needs only_satisfied=True. To keep the best attempt, set best_of.")
    return arguments


def check_arguments(
    n: int | None,
    seed: int,
    best_of: int,
    prompt: str | Sequence[str] | None,
    out: str | Path | None,
    overwrite: bool,
    only_satisfied: bool = False,
    max_attempts: int | None = None,
) -> None:
    """Raise `InputError` for an argument of `ppap.sample` that is invalid whatever the models are."""
    _validate_arguments(
        n=n,
        seed=seed,
        best_of=best_of,
        prompt=prompt,
        only_satisfied=only_satisfied,
        max_attempts=max_attempts,
    )
    if out is None:
        return
    if not isinstance(out, str | PathLike):
        raise InputError(f"out: expected the path of a directory, but got {out!r:.60}.")
    OutputDirectory(Path(out).expanduser(), RUN_RECORD_FILE, "", overwrite).check_usable()


class Request:
    """The arguments of `ppap.sample`, with the models loaded.

    Args:
        guides: The guides. It is empty for unguided sampling.
        prior: The loaded prior.
        recipe: Its `sampling` section applies.
        hardware: The device and precision.
        n: The number of images. None selects the length of the longest per-image list, or else 8.
        seed: Seeds the noise of all images.
        prompt: One prompt, or a list that is assigned round-robin.
        best_of: The number of attempts from which each image is selected.
        edit: The images to edit.
        only_satisfied: Whether each image is resampled until it satisfies every guide.
        max_attempts: The limit for each image with `only_satisfied`. Default: 100, or `best_of` if larger.
    """

    def __init__(
        self,
        guides: Sequence[Guide],
        prior: BasePrior,
        recipe: Recipe,
        hardware: Hardware,
        n: int | None,
        seed: int,
        prompt: str | Sequence[str] | None,
        best_of: int = 1,
        edit: Edit | None = None,
        only_satisfied: bool = False,
        max_attempts: int | None = None,
    ) -> None:
        if n is None:
            n = _infer_image_count(guides, prompt, edit)
        arguments = _validate_arguments(
            n=n,
            seed=seed,
            best_of=best_of,
            prompt=prompt,
            only_satisfied=only_satisfied,
            max_attempts=max_attempts,
        )
        assert arguments.n is not None
        self.n, self.best_of, self.recipe = arguments.n, arguments.best_of, recipe
        self.max_attempts = arguments.max_attempts
        if arguments.only_satisfied and self.max_attempts is None:
            self.max_attempts = max(DEFAULT_MAX_ATTEMPTS, self.best_of)
        self.guides = [replace(guide, target=_truncate(guide.target, self.n, "targets")) for guide in guides]
        self._check_selection()
        for guide in guides:
            _warn_if_unused(len(evaluate_strength(guide.strength, 0)), self.n, "strengths")
        _warn_if_unused(edit.source_count if edit else 0, self.n, "input images or masks")
        given_prompts = _truncate(arguments.prompt, self.n, "prompts")
        self.prompts = given_prompts if isinstance(given_prompts, list) else [given_prompts or ""]
        self.size = prior.get_image_size(recipe.sampling.size)
        prompts = _assign_prompts(prior, self.prompts, self.n, arguments.seed)
        self.sampler = Sampler(prior, recipe.sampling, hardware, arguments.seed, prompts, edit)
        for guide in guides:
            guide.experts.require_compatible(prior)
            if guide.experts.kind.trains:
                guide.experts.manifest.space.require_channels(prior.get_sample_shape(recipe.sampling.size)[0])
            guide.experts.move_to(hardware)

    def _check_selection(self) -> None:
        """Check that the teachers can select among attempts, if `best_of` or `only_satisfied` needs that."""
        if self.best_of == 1 and self.max_attempts is None:
            return
        option = "best_of" if self.max_attempts is None else "only_satisfied"
        if not self.guides:
            raise InputError(f"{option} needs experts and a target to choose by.")
        for number, guide in enumerate(self.guides, 1):
            task = guide.experts.task
            name = f"guide {number} ({task.name})"
            has_threshold = guide.loss is None and type(task).satisfied is not GuidanceTask.satisfied
            if self.max_attempts is not None and not has_threshold:
                raise _create_threshold_error(name, guide)
            if not guide.experts.teacher.is_available:
                raise ModelError(
                    f"{option} needs the teacher of {name}, which its manifest does not name. Pass it: "
                    "ppap.load(path, backbone=...), or --backbone."
                )
            guide.experts.teacher.load_backbone()

    @cached_property
    def _reference_target(self) -> Photo:
        progress.log_message("No target was given, so it is the teacher's prediction on one unguided sample.")
        return Photo(self.sampler.generate_unguided(1, "reference")[0])

    def resolve_run(self) -> Run:
        """Validate the targets, and return the run."""
        resolved_guides = []
        for guide_index, guide in enumerate(self.guides):
            if not guide.has_objective:
                guide = replace(guide, target=self._reference_target)
            resolved = ResolvedGuide.from_guide(guide, guide_index, self.size, self.sampler.prior.schedule)
            if guide.is_enabled and not any(map(resolved.is_active_at, self.sampler.runner.levels)):
                raise resolved.create_inactive_error()
            if self.max_attempts is not None and not _has_threshold(resolved):
                raise _create_threshold_error(resolved.name, guide)
            resolved_guides.append(resolved)
        sampler = self._create_calibrated_sampler()
        guides = list(map(_resolve_directory_targets, self.guides, resolved_guides))
        return Run(
            sampler, self.recipe, guides, resolved_guides, self.best_of, self.prompts, self.max_attempts
        )

    def _create_calibrated_sampler(self) -> Sampler:
        """Apply the first guide's calibration, which may be newer than this request."""
        calibration = self.guides[0].experts.manifest.calibration if self.guides else None
        if calibration is None or self.sampler.runner.has_own_scheduler:
            return self.sampler
        return replace(self.sampler, settings=calibration.apply_to_solver(self.sampler.settings))

    def validate_run(self, out: str | Path | None, overwrite: bool) -> None:
        """Raise `InputError` for an invalid target or output directory, without sampling."""
        run = self.resolve_run()
        if out is not None:
            directory = create_output_directory(out, run, overwrite)
            directory.check_writable(directory.parts)

    def execute_run(self, out: str | Path | None, overwrite: bool, grid: bool = False) -> Result:
        """Sample the images. `out`, `overwrite` and `grid` are as in `ppap.sample`."""
        run = self.resolve_run()
        if out is not None:
            return execution.sample_to_directory(run, create_output_directory(out, run, overwrite), grid)
        if self.sampler.hardware.group or not run.fits_memory:
            return execution.sample_to_cache(run)
        return execution.sample_to_memory(run)


def _infer_image_count(guides: Sequence[Guide], prompt: Any, edit: Edit | None) -> int:
    values = [prompt, *(guide.target for guide in guides), *(guide.strength for guide in guides)]
    lengths = [len(value) for value in values if isinstance(value, list | tuple)]
    if 0 in lengths:
        raise InputError("n: cannot be inferred, because the list of targets or prompts is empty.")
    strength_counts = [len(evaluate_strength(guide.strength, 0)) for guide in guides]
    lengths += [count for count in strength_counts if count > 1]
    if edit:
        lengths.append(edit.source_count)
    return max(lengths, default=DEFAULT_IMAGE_COUNT)


def _warn_if_unused(count: int, image_count: int, description: str) -> None:
    if count > image_count:
        progress.emit_warning(
            f"There are {count} {description} for n={image_count}, so only the first {image_count} are used."
        )


def _truncate(values: Any, image_count: int, description: str) -> Any:
    """Return the first `image_count` items of a list, and any other value unchanged."""
    if not isinstance(values, list | tuple):
        return values
    if not values:
        raise InputError(f"The list of {description} is empty.")
    _warn_if_unused(len(values), image_count, description)
    return values[:image_count]


def _assign_prompts(prior: BasePrior, prompts: list[str], image_count: int, seed: int) -> list[str]:
    """Assign `prompts` round-robin. Without any, a class-conditional prior gets random classes."""
    if prior.classes and not any(prompts):
        # A constant count makes the class of each image independent of `image_count`.
        indices = torch.randint(len(prior.classes), (MAX_IMAGES,), generator=create_generator("order", seed))
        return [prior.classes[index] for index in indices[:image_count].tolist()]
    if prior.classes and not all(prompts):
        raise InputError("This prior's prompts are its classes, but one of the prompts is empty.")
    loading.check_prompts(prior, prompts)
    return [prompts[index % len(prompts)] for index in range(image_count)]


def _has_threshold(guide: ResolvedGuide) -> bool:
    outputs = torch.zeros(1, *guide.teacher.shape)
    return call_task_metric(guide.teacher.task, "satisfied", outputs, guide.get_targets([0])) != [None]


def _create_threshold_error(name: str, guide: Guide) -> InputError:
    reason = "its task does not define `satisfied`" if guide.loss is None else "it has a custom loss"
    return InputError(
        f"only_satisfied cannot test whether an image satisfies {name}, because {reason}. To keep the "
        "attempt with the lowest loss, set best_of."
    )


def _convert_directory_names(target: Any) -> Any:
    """Replace each string that names a directory with its absolute `Path`, or return `target` itself."""
    if not isinstance(target, list | tuple | Not):
        return (
            Path(target).expanduser().resolve()
            if isinstance(target, str) and is_directory(target)
            else target
        )
    items = target.names if isinstance(target, Not) else target
    converted = [_convert_directory_names(item) for item in items]
    if all(new is old for new, old in zip(converted, items, strict=True)):
        return target
    return Not(converted) if isinstance(target, Not) else converted


def _resolve_directory_targets(given: Guide, resolved: ResolvedGuide) -> Guide:
    """Record a string as a directory if its `Path` gives the same target tensor. It may also be a class."""
    targets = given.targets

    def resolve_target(index: int) -> Any:
        converted = _convert_directory_names(targets[index])
        if converted is not targets[index]:
            with suppress(PPAPError):
                actual = LazyTargets([converted], resolved.teacher, resolved.mask)[0]
                expected = resolved.targets[index]
                if actual.shape == expected.shape and actual.allclose(expected, 1e-3, 1e-5, equal_nan=True):
                    return converted
        return targets[index]

    resolved_targets = map_distinct_indices(resolve_target, targets)
    is_list = isinstance(given.target, list | tuple)
    return replace(given, target=resolved_targets if is_list else resolved_targets[0])
