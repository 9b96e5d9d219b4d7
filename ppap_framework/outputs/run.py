"""A validated request, and the digests that decide whether existing images can be reused."""

import math
import os
from collections.abc import Callable, Mapping, Sequence, Set
from dataclasses import dataclass
from functools import cached_property
from numbers import Real
from pathlib import Path
from typing import Any

import torch

from .. import progress
from ..config import Recipe
from ..contracts.targets import Map, Not, Photo
from ..errors import ModelError
from ..files import cache, fingerprint, image_discovery
from ..files.images import Size
from ..guidance.guide import Guide, ResolvedGuide
from ..guidance.strength import tabulate_strength
from ..hardware import isolate_torch_state
from ..models import loading
from ..sampling.sampler import Sampler
from .target_encoding import decode_target, encode_options, encode_target, is_directory, map_values

MAX_MEMORY_BYTES = 64 << 20
"""The images of a larger run stay on disk until they are accessed."""


@dataclass(frozen=True)
class Run:
    """A request whose targets have been validated.

    Attributes:
        sampler: Generates the images.
        recipe: The settings of the run.
        guides: The guides as given, with an absolute path for each target that is a directory.
        resolved: The same guides, with their targets as tensors.
        best_of: The number of attempts from which each image is selected.
        prompt: The prompts as given.
        max_attempts: With `only_satisfied`, the limit for each image. Otherwise None.
    """

    sampler: Sampler
    recipe: Recipe
    guides: Sequence[Guide]
    resolved: Sequence[ResolvedGuide]
    best_of: int = 1
    prompt: Sequence[str] = ()
    max_attempts: int | None = None

    @property
    def only_satisfied(self) -> bool:
        return self.max_attempts is not None

    @property
    def image_count(self) -> int:
        """The number of requested images."""
        return len(self.sampler.prompts)

    @property
    def image_size(self) -> Size:
        """The height and width of an image, before any upsampler."""
        return self.sampler.prior.get_image_size(self.sampler.settings.size)

    @property
    def fits_memory(self) -> bool:
        return 3 * torch.float32.itemsize * self.image_count * math.prod(self.image_size) <= MAX_MEMORY_BYTES

    @cached_property
    def can_evaluate(self) -> bool:
        """Whether there are guides and all their teachers load. The first access logs a failure."""
        for guide in self.resolved:
            message = f"The images get no verdicts or metrics without the teacher of {guide.name}."
            if not guide.teacher.is_available:
                progress.log_message(f"{message} Pass it: ppap.load(path, backbone=...), or --backbone.")
                return False
            try:
                guide.teacher.load_backbone()
            except ModelError as error:
                progress.emit_warning(f"{message} {error}")
                return False
        return bool(self.resolved)

    @cached_property
    def image_identities(self) -> list[str]:
        """A digest of each image's inputs.

        It omits `n` and `max_attempts`, so that a run with a larger value reuses the existing images.
        """
        sampler = self.sampler
        shared_digest = cache.compute_digest(
            sampler.seed,
            sampler.hardware.precision,
            self.recipe.sampling.model_dump(
                exclude={"batch_size"}
            ),  # the experts' id covers their calibration
            sampler.fingerprint,
            cache.get_code_versions(),
            "only_satisfied" if self.only_satisfied else self.best_of,
            [self._describe_guide(guide) for guide in self.resolved],
        )
        columns: list[Sequence[Any]] = [sampler.prompts]
        for given, resolved in zip(self.guides, self.resolved, strict=True):
            columns += [_hash_targets(given, resolved), self._hash_strengths(resolved)]
        if sampler.edit:
            columns.append(sampler.edit.hash_inputs(range(self.image_count)))
        return [
            cache.compute_digest(shared_digest, [column[index % len(column)] for column in columns])
            for index in range(self.image_count)
        ]

    @cached_property
    def identity(self) -> str:
        """A digest of all inputs."""
        return cache.compute_digest(self.image_identities, self.max_attempts)

    def _describe_guide(self, resolved: ResolvedGuide) -> list[Any]:
        guide, settings = resolved.guide, resolved.guide.resolve_settings()
        return [
            guide.experts.manifest.id,
            guide.experts.recipe.dump_expert_settings(),
            fingerprint.hash_code(guide.experts.task, loading.create_rule(settings)),
            settings.model_dump(),
            [float(bound) for bound in guide.interval],
            describe_content(guide.mask),
            None if guide.loss is None else self._hash_loss(resolved),
        ]

    @isolate_torch_state()
    def _hash_loss(self, guide: ResolvedGuide) -> str:
        """Hash a custom loss's code and variables, and its values, which also identify a library function."""
        hardware = self.sampler.hardware
        outputs = torch.randn(2, *guide.teacher.shape, generator=torch.Generator().manual_seed(0))
        outputs = outputs.to(hardware.device)
        values = guide.teacher.task.guidance_loss(outputs, outputs)
        digest = cache.resolve_cache_key(fingerprint.hash_code([guide.guide.loss]), [values], 1e-4)
        return hardware.broadcast_object(digest)

    def _hash_strengths(self, guide: ResolvedGuide) -> list[str]:
        """Return digests that are assigned to the images round-robin, as the strengths are."""
        rows = tabulate_strength(guide.guide.strength)
        if callable(guide.guide.strength):
            rows += map(guide.get_strengths, self.sampler.runner.levels)
        period = min(math.lcm(*map(len, rows)), self.image_count)
        return [cache.compute_digest([row[index % len(row)] for row in rows]) for index in range(period)]


def _hash_targets(given: Guide, resolved: ResolvedGuide) -> list[str]:
    targets = given.targets

    def hash_target(index: int) -> str:
        source = targets[index].source if isinstance(targets[index], Map) else targets[index]
        # The meaning of a text annotation depends on other files, such as YOLO's classes.txt.
        is_annotation = fingerprint.is_file(source) and Path(source).suffix.lower() == ".txt"
        if is_annotation and len(resolved.teacher.shape) == 3:
            return fingerprint.hash_tensors(resolved.targets[index])
        return cache.compute_digest(describe_content(targets[index]))

    return map_distinct_indices(hash_target, targets)


def describe_content(target: Any) -> Any:
    """Describe a target as JSON, with digests of its files. Encoding and decoding does not change it."""
    if isinstance(target, list | tuple):
        return map_distinct_indices(lambda index: describe_content(target[index]), target)
    if isinstance(target, Mapping):
        return map_values(target, describe_content)
    if isinstance(target, Set):
        return encode_target(target)
    if isinstance(target, Not):
        return ["Not", describe_content(target.names)]
    if isinstance(target, Photo):
        return ["Photo", describe_content(target.source)]
    if isinstance(target, Map):
        return ["Map", describe_content(target.source), fingerprint.hash_content(encode_options(target.how))]
    if isinstance(target, os.PathLike) and is_directory(target):
        return fingerprint.hash_content(image_discovery.files_under(Path(target)))
    if isinstance(target, Real):
        target = decode_target(encode_target(target))
    return fingerprint.hash_content(target)


def map_distinct_indices(function: Callable[[int], Any], values: Sequence[Any]) -> list[Any]:
    """Return `function(index)` for each index of `values`, with one call for each distinct value."""
    keys = [value if isinstance(value, str) else id(value) for value in values]
    index_by_key = {key: index for index, key in enumerate(keys)}
    results = {key: function(index) for key, index in index_by_key.items()}
    return [results[key] for key in keys]
