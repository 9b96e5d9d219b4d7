"""The images of a finished run, with their metadata and the teachers' evaluations."""

import io
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from .. import progress
from ..config import Recipe
from ..contracts.task import compute_loss
from ..files import images
from ..files.output_directory import LedgerEntry, OutputDirectory
from ..hardware import isolate_torch_state
from ..sampling.scoring import GeneratedImage, TeacherEvaluation, evaluate_images
from .metadata import GRID_IMAGES, Annotations, create_rows
from .run import Run
from .run_record import create_run_record
from .summary import Summary

CHUNK_SIZE = 64


@dataclass(frozen=True)
class StoredImages:
    """Images that are read from an output directory on access."""

    directory: OutputDirectory
    entries: Sequence[LedgerEntry]

    def __getitem__(self, positions: list[int]) -> Tensor:
        """Return (len(positions), 3, H, W) RGB in [0, 1]."""
        contents = (self.directory.read_file(self.entries[position]) for position in positions)
        pixels = np.stack([np.asarray(Image.open(io.BytesIO(content))) for content in contents])
        return torch.from_numpy(pixels).permute(0, 3, 1, 2) / 255


class ImageCollection:
    """The images of a run, in memory or read from a directory on access.

    A teacher runs on an image when a member first needs its prediction.

    Attributes:
        run: The inputs.
        annotations: What sampling and the teachers found for each image.
        indices: The index in the run of each image. It has gaps where `only_satisfied` found no image.
        seconds: The duration of sampling.
    """

    def __init__(
        self, run: Run, rgb: Tensor | StoredImages, annotations: Annotations, seconds: float
    ) -> None:
        self.run = run
        self.annotations = annotations
        self.indices = sorted(annotations.encoded)
        self.seconds = seconds
        self._rgb = rgb
        self._is_evaluated = False
        self._issued_warnings: set[str] = set()

    def __len__(self) -> int:
        return len(self.indices)

    @property
    def recipe(self) -> Recipe:
        return self.run.recipe

    @property
    def record(self) -> dict[str, Any]:
        """The inputs of the run, as in run.json."""
        with isolate_torch_state():
            return create_run_record(self.run)

    def read_images(self, positions: Sequence[int]) -> Tensor:
        """Return the images at these positions of the result, (len(positions), 3, H, W)."""
        return self._rgb[list(positions)] if positions else torch.empty(0, 3, *self.run.image_size)

    def chunks(self) -> Iterator[tuple[range, Tensor]]:
        """Yield up to 64 consecutive positions at a time, with their (batch, 3, H, W) images."""
        for start in range(0, len(self), CHUNK_SIZE):
            positions = range(start, min(start + CHUNK_SIZE, len(self)))
            yield positions, self.read_images(positions)

    @cached_property
    def images(self) -> Tensor:
        """(n, 3, H, W) float32 RGB in [0, 1], on the CPU."""
        if isinstance(self._rgb, Tensor):
            return self._rgb
        image_shape = self.read_images(range(min(len(self), 1))).shape[1:]
        all_images = torch.empty(len(self), *image_shape)
        for positions, rgb in self.chunks():
            all_images[positions.start : positions.stop] = rgb
        return all_images

    def pil(self) -> list[Image.Image]:
        """Return the images as 8-bit RGB."""
        return [images.to_pil(image) for _, rgb in self.chunks() for image in rgb]

    @cached_property
    def unguided_images(self) -> Tensor:
        """Up to 20 unguided images with the seeds of the run's first images, (count, 3, H, W)."""
        return self.run.sampler.generate_unguided(min(self.run.image_count, GRID_IMAGES))

    @cached_property
    def losses(self) -> list[Tensor]:
        """For each guide, the teacher's guidance loss on each image, shaped (n,). NaN if it was blanked."""
        losses = torch.empty(len(self.run.resolved), len(self))
        for positions, rgb in self.chunks():
            for guide_index, values in enumerate(self.losses_of(rgb, positions.start)):
                losses[guide_index, positions.start : positions.stop] = values
        is_blanked = [self.annotations[index]["blanked"] for index in self.indices]
        return list(losses.masked_fill(torch.tensor(is_blanked, dtype=torch.bool), math.nan))

    @isolate_torch_state()
    def losses_of(self, rgb: Tensor, start: int = 0) -> list[Tensor]:
        """Compute each guide's guidance loss on other images, such as unguided ones.

        Args:
            rgb: (batch, 3, H, W) images in [0, 1].
            start: The position in this result of the image whose target applies to `rgb[0]`.

        Returns:
            For each guide, (batch,) losses.
        """
        indices = [self.indices[position % len(self)] for position in range(start, start + len(rgb))]
        return [
            compute_loss(
                guide.teacher.task, "guidance", guide.teacher.predict_resized(rgb), guide.get_targets(indices)
            )
            for guide in self.run.resolved
        ]

    def _evaluate_images(self, positions: Sequence[int]) -> Iterator[list[GeneratedImage]]:
        """Yield the images at `positions` in chunks, evaluated if the teachers are available."""
        for start in range(0, len(positions), CHUNK_SIZE):
            chunk, batch = positions[start : start + CHUNK_SIZE], []
            for position, rgb in zip(chunk, self.read_images(chunk), strict=True):
                index = self.indices[position]
                annotation = self.annotations[index]
                batch.append(GeneratedImage(index, annotation["attempt"], rgb, (), annotation["blanked"]))
            if self.run.can_evaluate:
                batch = evaluate_images(self.run.resolved, batch)
                self.annotations.add_images(batch)
            yield batch

    @isolate_torch_state()
    def complete_annotations(self) -> None:
        """Evaluate the images that sampling did not evaluate."""
        if self._is_evaluated:
            return
        if self.run.can_evaluate:
            positions = [p for p, index in enumerate(self.indices) if "loss" not in self.annotations[index]]
            for _ in self._evaluate_images(positions):
                pass
        self._is_evaluated = True
        self.warn_about_failures()

    def get_evaluations(self, positions: Sequence[int], guide_index: int) -> list[TeacherEvaluation]:
        """Return one guide's evaluations of the images at a few positions. They are kept in memory."""
        indices, evaluations = (
            [self.indices[position] for position in positions],
            self.annotations.evaluations,
        )
        self.annotations.retained_indices.update(indices)
        for _ in self._evaluate_images([p for p in positions if self.indices[p] not in evaluations]):
            pass
        return [evaluations[index][guide_index] for index in indices]

    def iterate_metadata(self) -> Iterator[dict[str, Any]]:
        """Return the rows of `metadata` one at a time."""
        self.complete_annotations()
        return create_rows(self.run, self.indices, self.annotations)

    @cached_property
    def metadata(self) -> list[dict[str, Any]]:
        """For each image, its row of metadata.jsonl without the file names."""
        return list(self.iterate_metadata())

    def _count_images(self) -> Summary:
        return Summary.from_annotations(self.run, (self.annotations[index] for index in self.indices))

    @cached_property
    def summary(self) -> Summary:
        """The numbers of satisfied, unsatisfied, blanked and non-finite images, and of rejected attempts."""
        self.complete_annotations()
        return self._count_images()

    def warn_about_failures(self) -> None:
        """Issue a `PPAPWarning`, once, for each kind of failure that is known without running a teacher."""
        summary, messages = self._count_images(), []
        if summary.images < summary.requested:
            messages.append(
                f"only_satisfied found {summary.images} of {summary.requested} images, and discarded "
                f"{summary.rejected_attempts} unsatisfied attempts. The other images reached "
                f"max_attempts={self.run.max_attempts}. Increase max_attempts or the strength."
            )
        if summary.blanked:
            messages.append(
                f"The safety checker blanked {summary.blanked} of {summary.images} images. They are marked "
                "`blanked` in the metadata, and satisfy no guide."
            )
        if summary.non_finite:
            messages.append(
                f"A teacher's output is not finite for {summary.non_finite} of {summary.images} images. They "
                'are marked `non_finite` in the metadata, and are unsatisfied. Try precision="fp32".'
            )
        for message in messages:
            if message not in self._issued_warnings and not self.run.sampler.hardware.rank:
                self._issued_warnings.add(message)
                progress.emit_warning(message)
