"""Guide toward images similar to those in a directory."""

from os import PathLike
from pathlib import Path
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from einops import rearrange
from pydantic import Field
from torch import Tensor

from ppap_framework import InputError, Map, Photo, Teacher
from ppap_framework.files import images
from ppap_framework.hardware import memoize_per_job
from ppap_framework.progress import emit_warning

from .embeddings import EmbeddingDirection, EmbeddingOptions, EmbeddingTask

MAX_IMAGES, BATCH_SIZE, THUMBNAIL_SIZE = 512, 16, 96
MARGIN = 1.25
"""Scales the goal, because experts overestimate the projection of a guided image."""


class LikenessOptions(EmbeddingOptions):
    reach: float = Field(default=3.5, gt=0, allow_inf_nan=False)
    """The maximum distance of a goal from the dataset's mean, in standard deviations along its direction."""
    tolerance: float = Field(default=1.0, ge=0, allow_inf_nan=False)
    """The largest distance from the goal, in the same units, that counts as satisfied."""


class Likeness(EmbeddingTask):
    name = "likeness"
    Options: ClassVar[type[EmbeddingOptions]] = LikenessOptions

    def default_backbone(self) -> str:
        return "hf:facebook/dinov2-small"

    def compute_direction(self, value: Any, teacher: Teacher) -> EmbeddingDirection:
        """Use the images' mean as the direction, and their mean leave-one-out projection as the distance."""
        source = value.source if isinstance(value, Photo | Map) else value
        if isinstance(source, str | PathLike):  # a run reads its targets several times, first to check them
            path, caption = _resolve_path(source), Path(source).name
            key = (teacher.backbone, teacher.image_size, path.resolve())
            raw, collage = memoize_per_job(key, lambda: _embed_images(_list_images(path), teacher))
        else:
            caption = "the photo"
            raw, collage = _embed_images([source], teacher)
        embeddings = teacher.calibrated(raw)
        others = embeddings.sum(0) - embeddings if len(embeddings) > 1 else embeddings
        mean_projection = float((embeddings * F.normalize(others, dim=1)).sum(1).mean())
        if self.statistics is not None and mean_projection <= 0:
            emit_warning(
                f"The photos in {caption} share nothing that sets them apart from the prior's images."
            )
        return EmbeddingDirection(embeddings.mean(0), MARGIN * mean_projection, caption, collage)


@torch.no_grad()
def _embed_images(photos: list[Any], teacher: Teacher) -> tuple[Tensor, Tensor]:
    """Return the uncalibrated (N, D) embeddings and a thumbnail."""
    size, batches = teacher.image_size, []
    for start in range(0, len(photos), BATCH_SIZE):
        rgb = torch.stack([images.photo(photo, size) for photo in photos[start : start + BATCH_SIZE]])
        batches.append(teacher.raw(rgb.to(teacher.hardware.device)).cpu())
    return torch.cat(batches), _create_collage(photos, images.limit_longest_side(size, THUMBNAIL_SIZE))


def _create_collage(photos: list[Any], size: images.Size) -> Tensor:
    """Tile four of the photos, or return the first if there are fewer."""
    column_count = 2 if len(photos) >= 4 else 1
    tiles = torch.stack([images.photo(photo, size) for photo in photos[: column_count**2]])
    return rearrange(tiles, "(y x) c h w -> c (y h) (x w)", x=column_count)


def _resolve_path(source: str | PathLike) -> Path:
    path = Path(source).expanduser()
    if not str(source) or not path.exists():
        raise InputError(f"Expected a directory of images or an image file, and {str(source)!r} is neither.")
    return path


def _list_images(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    files = images.files_under(path)
    if len(files) > MAX_IMAGES:
        emit_warning(f"Using {MAX_IMAGES} evenly spaced images of the {len(files)} in {path}.")
        return [files[index * len(files) // MAX_IMAGES] for index in range(MAX_IMAGES)]
    return files
