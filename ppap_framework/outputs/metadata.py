"""The metadata of each image: its inputs, and an annotation with what sampling and the teachers found."""

import json
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..contracts.task import describe_task
from ..errors import PluginError
from ..experts.local_paths import has_absolute_path
from ..files import paths
from ..guidance.guide import ResolvedGuide
from ..guidance.strength import evaluate_strength
from ..noise import create_generator
from ..sampling.scoring import GeneratedImage, TeacherEvaluation
from .run import Run, map_distinct_indices
from .target_encoding import encode_target

GRID_IMAGES = 20
BASELINE_IMAGES = 64
"""The number of images on which the permutation baseline is measured."""
CUSTOM_LOSS_LABEL = "custom loss"

Annotation = dict[str, Any]


class Annotations:
    """The annotation of each image of a run, by image index.

    Attributes:
        encoded: The annotations as JSON, which takes less memory than dicts.
        evaluations: The teachers' outputs for the images that the grid and the baseline need.
    """

    def __init__(self, run: Run) -> None:
        self.encoded: dict[int, str] = {}
        self.evaluations: dict[int, list[TeacherEvaluation]] = {}
        self._guides = run.resolved
        self.retained_indices = {*range(GRID_IMAGES), *select_baseline_positions(run.image_count)}

    def __getitem__(self, index: int) -> Annotation:
        return json.loads(self.encoded[index])

    def add_images(self, batch: Iterable[GeneratedImage]) -> None:
        for image in batch:
            self.encoded[image.index] = json.dumps(create_annotation(self._guides, image))
            if image.evaluations and image.index in self.retained_indices:
                # A view would keep the outputs of the whole batch in memory.
                self.evaluations[image.index] = [
                    replace(evaluation, output=evaluation.output.clone()) for evaluation in image.evaluations
                ]


def select_baseline_positions(image_count: int) -> list[int]:
    """Return up to `BASELINE_IMAGES` positions in a fixed random order."""
    return torch.randperm(image_count, generator=create_generator("order", 0))[:BASELINE_IMAGES].tolist()


def get_column_suffix(guide_index: int) -> str:
    """Return "" for the first guide, "_2" for the second, and so on."""
    return f"_{guide_index + 1}" if guide_index else ""


def create_annotation(guides: Sequence[ResolvedGuide], image: GeneratedImage) -> Annotation:
    """Return the attempt number and flags of `image`, and each guide's columns if it has been evaluated."""
    # Every row has the flags, because `datasets` infers the columns from the first rows.
    annotation: Annotation = {"attempt": image.attempt, "blanked": image.is_blanked}
    if image.evaluations:
        annotation["non_finite"] = not all(evaluation.is_finite for evaluation in image.evaluations)
    for guide_index, evaluation in enumerate(image.evaluations):
        task = guides[guide_index].teacher.task
        columns: Annotation = {
            "loss": float(f"{evaluation.loss:.6g}"),
            "agreement": evaluation.agreement and float(f"{evaluation.agreement:.6g}"),
            "satisfied": evaluation.satisfied,
        }
        if evaluation.is_finite and not image.is_blanked:
            columns["verdict"] = task.verdict(evaluation.output) or None
        suffix = get_column_suffix(guide_index)
        try:
            annotation |= {
                key + suffix: _to_json(value) for key, value in columns.items() if value is not None
            }
        except TypeError as error:
            raise PluginError(
                f"{describe_task(task)} must give JSON values as its verdict, not a {error}."
            ) from None
    return annotation


def _to_json(value: Any) -> Any:
    """Convert to strict JSON, which has no NaN. Raise `TypeError` with the name of an unsupported type."""
    if isinstance(value, Tensor | np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, dict):
        return {str(key): _to_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_to_json(item) for item in value]
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if isinstance(value, str):
        return paths.escape_surrogates(value)
    if not isinstance(value, int | None):
        raise TypeError(type(value).__name__)
    return value


def encode_column(targets: Sequence[Any]) -> list[Any]:
    """Encode targets as a column of one type: numbers if all are numbers, and otherwise strings.

    A path is shortened to its file name, and has parent directories only where file names collide.
    """
    encoded = map_distinct_indices(lambda index: encode_target(targets[index]), targets)
    if all(isinstance(value, int | float) for value in encoded):
        return encoded
    short_paths = paths.shorten_paths(filter(_is_local_path, set(_iterate_strings(encoded))))

    def format_value(index: int) -> str:
        value = paths.map_strings(encoded[index], lambda text: short_paths.get(text, text))
        text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
        return paths.escape_surrogates(text)

    return map_distinct_indices(format_value, encoded)


def _iterate_strings(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _iterate_strings(item)


def _is_local_path(text: str) -> bool:
    return (text.startswith("~") or Path(text).is_absolute()) and has_absolute_path(text)


def _create_input_columns(run: Run) -> dict[str, Sequence[Any]]:
    """Return the columns that are known before sampling. Their values are assigned round-robin."""
    sampler = run.sampler
    columns: dict[str, Sequence[Any]] = {"seed": [sampler.seed]}
    if sampler.prior.conditional:
        columns["prompt"] = [paths.escape_surrogates(prompt) for prompt in sampler.prompts]
    if sampler.edit:
        columns["original"] = encode_column(sampler.edit.image_sources)
        if sampler.edit.mask_sources:
            columns["mask_image"] = encode_column(sampler.edit.mask_sources)
    for guide_index, guide in enumerate(run.guides):
        suffix = get_column_suffix(guide_index)
        columns[f"target{suffix}"] = (
            encode_column(guide.targets) if guide.loss is None else [CUSTOM_LOSS_LABEL]
        )
        strengths = evaluate_strength(guide.strength, 0)
        if len(strengths) > 1 and not callable(guide.strength):
            columns[f"strength{suffix}"] = strengths
    return columns


def create_rows(run: Run, indices: Iterable[int], annotations: Annotations) -> Iterator[dict[str, Any]]:
    """Yield the metadata of the images with these indices, without file names."""
    columns = _create_input_columns(run)
    for index in indices:
        inputs = {name: values[index % len(values)] for name, values in columns.items()}
        yield {"index": index, **inputs, **annotations[index]}
