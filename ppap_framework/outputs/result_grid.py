"""The rows of grid.png: originals, targets, images, predictions and unguided images."""

from collections.abc import Sequence
from pathlib import Path

import torch
from PIL import Image
from torch import Tensor

from ..files import images
from ..files.images import Size
from ..guidance.guide import ResolvedGuide
from ..guidance.strength import evaluate_strength
from ..sampling.editing import Edit
from ..sampling.scoring import Metric, get_score
from .grid import Cell, Row, render_grid
from .image_collection import ImageCollection
from .metadata import CUSTOM_LOSS_LABEL, GRID_IMAGES


def render_result_grid(result: ImageCollection, metrics: Sequence[Metric], unguided: bool) -> Image.Image:
    """Render the first images of `result`. With `unguided`, add the unguided images with the same seeds."""
    run, indices = result.run, result.indices[:GRID_IMAGES]
    footer = _create_footer(result, metrics)
    if not indices:
        return render_grid([], run.image_size, footer)
    rgb = result.read_images(range(len(indices)))
    size = (rgb.shape[2], rgb.shape[3])
    rows_above = _create_edit_rows(run.sampler.edit, indices, size) if run.sampler.edit else []
    rows_below: list[Row] = []
    for guide_index, guide in enumerate(run.resolved):
        suffix = f" {guide_index + 1}" if len(run.resolved) > 1 else ""
        rows_above.append(Row(f"target{suffix}", [draw_target(guide, index) for index in indices]))
        strengths = evaluate_strength(guide.guide.strength, 0)
        if len(strengths) > 1 and not callable(guide.guide.strength):
            rows_above.append(
                Row(f"strength{suffix}", [f"{strengths[i % len(strengths)]:g}" for i in indices])
            )
        if not run.can_evaluate:
            continue
        predictions, scores = _draw_predictions(result, guide_index, indices)
        is_captioned = all(isinstance(cell, str) for cell in predictions)
        # Below its image, a caption would seem to label the next row.
        (rows_above if is_captioned else rows_below).append(Row(f"predicted{suffix}", predictions))
        if guide.guide.loss is not None:
            rows_below.append(Row(f"loss{suffix}", scores))
        elif not is_captioned:
            rows_below.append(Row(f"score{suffix}", scores))
    rows = [*rows_above, Row("guided" if run.resolved else "unguided", list(rgb)), *rows_below]
    if run.resolved and unguided:
        unguided_images = dict(enumerate(result.unguided_images))
        rows.append(Row("unguided", [unguided_images.get(index) for index in indices]))
    return render_grid(rows, size, footer)


def _create_footer(result: ImageCollection, metrics: Sequence[Metric]) -> list[str]:
    guides = result.run.resolved
    lines = [str(metric) for metric in metrics]
    if not lines and len(guides) > 1:
        lines = [guide.name for guide in guides]
    return lines + result.summary.format_lines()


def _create_edit_rows(edit: Edit, indices: Sequence[int], size: Size) -> list[Row]:
    rows = [Row("original", list(edit.read_images(indices, size)))]
    if (masks := edit.read_masks(indices, size)) is not None:
        rows.append(Row("mask", list(masks.float())))
    return rows


def _draw_predictions(
    result: ImageCollection, guide_index: int, indices: Sequence[int]
) -> tuple[list[Cell], list[Cell]]:
    """Return the cells with one teacher's predictions on the first images, and those with their scores."""
    task = result.run.resolved[guide_index].teacher.task
    evaluations = result.get_evaluations(range(len(indices)), guide_index)
    predictions: list[Cell] = []
    for index, evaluation in zip(indices, evaluations, strict=True):
        if result.annotations[index]["blanked"]:
            predictions.append("(blanked)")
        else:
            predictions.append(task.draw(evaluation.output) if evaluation.is_finite else "(not finite)")
    return predictions, [f"{get_score(evaluation):.2f}" for evaluation in evaluations]


def draw_target(guide: ResolvedGuide, index: int) -> Cell:
    """Return the task's visualization of the target of image `index`, or else the target as a caption."""
    if guide.guide.loss is not None:
        return CUSTOM_LOSS_LABEL
    drawing = guide.teacher.task.draw(guide.get_targets([index])[0])
    if drawing is None:
        target = guide.guide.targets[index % len(guide.targets)]
        return Path(str(target)).name if isinstance(target, str | Path | int | float) else None
    if guide.mask is None or not isinstance(drawing, Tensor):
        return drawing
    mask = images.resize_batch(guide.mask[None], (drawing.shape[1], drawing.shape[2]))[0]
    return drawing.where(mask > 0, torch.nan)
