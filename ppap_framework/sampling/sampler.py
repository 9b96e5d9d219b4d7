"""Batching over images and processes. Image k depends only on the seed, k and its guides."""

import gc
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TypeVar

import torch
from torch import Tensor

from .. import progress
from ..config import Sampling
from ..contracts.prior import BasePrior
from ..errors import ResourceError
from ..files import cache, storage
from ..guidance.guide import ResolvedGuide
from ..guidance.guided_denoiser import GuidedDenoiser
from ..guidance.step import StepCallback
from ..hardware import Hardware, explain_out_of_memory
from ..noise import Stream, create_generator
from .editing import Edit
from .prior_identity import identify_prior
from .runner import Batch, Runner, create_runner
from .scoring import GeneratedImage

HOST_BATCH_SIZE = 20
GPU_BATCH_PIXELS, MAX_GPU_BATCH_SIZE = 2**24, 1024
"""The limits of a GPU's default batch, which is halved until it fits: 64 images of 512 x 512 pixels."""
T = TypeVar("T")
R = TypeVar("R")


class BatchMemoryError(ResourceError):
    """Memory ran out while a batch was generated."""


@dataclass(frozen=True)
class Sampler:
    """Generates the images of one run."""

    prior: BasePrior
    settings: Sampling
    hardware: Hardware
    seed: int
    prompts: Sequence[str]
    """One for each image of the run."""
    edit: Edit | None = None

    def __post_init__(self) -> None:
        if self.edit:
            self.edit.check_prior(self.prior, self.hardware, self.settings.size)

    @cached_property
    def runner(self) -> Runner:
        return create_runner(self.prior, self.settings, self.hardware, self.edit)

    @cached_property
    def fingerprint(self) -> str:
        """The prior's cache key on rank 0. Devices round differently, and all ranks need the same key."""
        identity = identify_prior(self.prior, self.hardware, self.settings.size)
        return self.hardware.broadcast_object(identity.source.fingerprint)

    def get_batch_size(self, image_count: int | None = None) -> int:
        """Return the size of the run's batches. It is the same on all ranks, whatever their free memory."""
        image_count = len(self.prompts) if image_count is None else image_count
        batch_size = self.settings.batch_size or self._get_default_batch_size()
        return min(batch_size, -(-image_count // self.hardware.process_count))

    def _get_default_batch_size(self) -> int:
        if self.hardware.device.type not in ("cuda", "xpu"):  # host memory is swapped before allocation fails
            return HOST_BATCH_SIZE
        height, width = self.prior.get_image_size(self.settings.size)
        return min(max(GPU_BATCH_PIXELS // (height * width), 1), MAX_GPU_BATCH_SIZE)

    def run_within_memory(self, items: Sequence[T], run_batch: Callable[[Sequence[T]], R]) -> list[R]:
        """Call `run_batch` on `items`, and if memory runs out, on parts of half the size until they fit.

        Later calls start with the size that fitted.

        Args:
            items: One for each image of a batch.
            run_batch: Generates some of the images. It must create their step callback itself.

        Returns:
            The result for each part, in order.
        """
        results = []
        while items:
            part = items[: min(self._batch_size_limits, default=len(items))]
            try:
                results.append(run_batch(part))
                items = items[len(part) :]
                continue
            except BatchMemoryError:
                if len(part) == 1:
                    raise
            self._batch_size_limits.append(-(-len(part) // 2))
            progress.log_message(
                f"Out of memory at batch size {len(part)}. Retrying with {self._batch_size_limits[-1]}."
            )
            gc.collect()  # the failed batch's tensors may be in reference cycles
        return results

    @cached_property
    def _batch_size_limits(self) -> list[int]:
        return []

    def split_into_batches(self, image_count: int | None = None) -> list[range]:
        indices = range(len(self.prompts) if image_count is None else image_count)
        batch_size = self.get_batch_size(image_count)
        return [indices[start : start + batch_size] for start in indices[::batch_size]]

    def generate_images(
        self,
        keys: Sequence[tuple[int, int]],
        callback: StepCallback | None,
        on_step: Callable[[], object],
        purpose: Stream = "sample",
    ) -> list[GeneratedImage]:
        """Generate one batch.

        Args:
            keys: The index and the attempt number of each image. They seed its noise.
            callback: Guides the batch.
            on_step: Called after each step.
            purpose: Separates the noise of different uses of one seed.
        """
        generators = [
            create_generator(purpose, self.seed, index, *([attempt] if attempt else []))
            for index, attempt in keys
        ]
        indices = [index for index, _ in keys]
        batch = Batch(generators, [self.prompts[index] for index in indices], callback, on_step, indices)
        advice = (
            "Lower batch_size (--batch-size)." if len(keys) > 1 else "batch_size is 1, so lower the size."
        )
        try:
            with explain_out_of_memory(advice):
                rgb, blanked_rows = self.runner.generate_images(batch)
        except ResourceError as error:
            if isinstance(error.__cause__, MemoryError | RuntimeError):
                raise BatchMemoryError(str(error)) from error.__cause__
            raise
        return [
            GeneratedImage(index, attempt, image, is_blanked=row in blanked_rows)
            for row, ((index, attempt), image) in enumerate(zip(keys, rgb.cpu(), strict=True))
        ]

    def generate_batches(
        self,
        batches: Sequence[Sequence[int]],
        guides: Sequence[ResolvedGuide] = (),
        purpose: Stream = "sample",
    ) -> Iterator[list[GeneratedImage]]:
        """Yield the first attempt at each batch of image indices."""
        step_count = len(batches) * len(self.runner.levels) if batches else 0
        with progress.create_progress_bar(step_count, "guided" if guides else "unguided", "step") as bar:

            def run_batch(indices: Sequence[int]) -> list[GeneratedImage]:
                bar.total = max(bar.total or 0, bar.n + len(self.runner.levels))
                denoiser = GuidedDenoiser.from_resolved(self.prior, guides, indices) if guides else None
                return self.generate_images([(index, 0) for index in indices], denoiser, bar.update, purpose)

            for indices in batches:
                yield [image for part in self.run_within_memory(indices, run_batch) for image in part]

    def generate_unguided(self, image_count: int, purpose: Stream = "sample") -> Tensor:
        """Return the first images without guidance, (image_count, 3, H, W). They are cached on disk."""
        if self.edit and purpose == "reference":  # a default target is a new image, not an edited one
            return replace(self, edit=None).generate_unguided(image_count, purpose)
        key = cache.compute_digest(
            self.fingerprint,
            self.settings.model_dump(exclude={"batch_size"}),
            [
                self.seed,
                purpose,
                self.prompts[:image_count],
                self.hardware.precision,
                cache.get_code_versions(),
            ],
            self.edit and self.edit.hash_inputs(range(image_count)),
        )
        path = cache.get_cache_directory() / "unguided" / key / "images.safetensors"
        with cache.protect_entry(path.parent):
            if path.exists():
                return storage.load_tensors(path)["images"]
            batches = self.generate_batches(self.split_into_batches(image_count), purpose=purpose)
            rgb = torch.stack([image.rgb for batch in batches for image in batch])
            with suppress(ResourceError):  # an unwritable cache only costs time
                storage.write_atomically(path, storage.serialize_tensors({"images": rgb}))
            return rgb
