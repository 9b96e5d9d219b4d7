"""The teacher's output for each clean image, computed once and cached next to the dataset."""

import math
from collections.abc import Callable, Iterator, Sequence
from itertools import takewhile

import torch
from torch import Tensor

from ..config import Recipe
from ..contracts.task import describe_task
from ..contracts.teacher import Teacher
from ..errors import InputError, ModelError, NumericalError
from ..files import cache, storage
from ..files.images import resize_batch
from ..hardware import explain_out_of_memory
from ..models.functions import FunctionBackbone
from ..models.sources import Source, compute_teacher_key
from ..sampling.runner import decode_samples
from .dataset_builder import DatasetBuilder
from .image_dataset import ImageDataset

MAX_STATISTICS_IMAGES = 4096
"""Number of labels that are passed to `GuidanceTask.calibrate`."""
LIVE_STATISTICS_IMAGES = 256
"""Number of training images that are labeled for that purpose if `training.teacher` is `live`."""
REVALIDATION_SAMPLE_COUNT = 5
"""Number of cached labels that are recomputed to detect a change in a function backbone."""


class Labels:
    """Computes, caches and reads the labels of one teacher on one dataset.

    Args:
        builder: Provides the dataset and the prior that decodes it.
        teacher: Computes the labels.
        source: Fingerprint of the teacher's backbone.
        recipe: The job's settings.
    """

    def __init__(self, builder: DatasetBuilder, teacher: Teacher, source: Source, recipe: Recipe) -> None:
        self.builder, self.teacher = builder, teacher
        self.class_targets: dict[str, Tensor] = {}
        """With `data.labelled`, the label for each subdirectory name."""
        if recipe.data.labelled:
            if not builder.image_paths:
                raise InputError(
                    "data.labelled needs data.folder, with one subdirectory of images per class."
                )
            class_names = {path.parent.name for path in builder.image_paths}
            self.class_targets = {name: teacher.task.make_target(name, teacher) for name in class_names}
        dataset = builder.dataset
        cache_entry = cache.get_cache_directory() / "sets" / dataset.record.id
        self.directory = cache_entry if builder.is_prebuilt else dataset.directory
        self.is_live = recipe.training.teacher == "live" and not self.class_targets
        self.set_recipe(recipe)
        teacher_key = compute_teacher_key(teacher, source, builder.prior_identity.images)
        key = cache.compute_digest(teacher_key, recipe.data.labelled)
        if isinstance(teacher.backbone, FunctionBackbone) and not self.class_targets:
            key = self._revalidate_key(key)
        self.key: str = teacher.hardware.broadcast_object(key)
        self.subdirectory = f"labels-{self.key}"
        self._memory_cache: dict[tuple[str, range], Tensor] = {}
        self._free_cache_bytes = recipe.training.window_mb << 20

    def set_recipe(self, recipe: Recipe) -> None:
        """Adopt a recipe with other sizes, and size the validation split: the dataset's first images."""
        self.recipe = recipe
        self.validation_count = max(2, min(recipe.data.held_out, len(self.builder.dataset) // 8))

    @property
    def bytes_per_label(self) -> int:
        """Disk space of one label."""
        return 0 if self.is_live else 4 * math.prod(self.teacher.shape)

    @property
    def store(self) -> ImageDataset:
        """The dataset's shard layout, at the directory that holds the labels."""
        return ImageDataset(self.directory, self.builder.dataset.record)

    @property
    def shards(self) -> list[range]:
        """The shards whose labels are stored."""
        dataset = self.builder.dataset
        image_count = self.validation_count + LIVE_STATISTICS_IMAGES if self.is_live else len(dataset)
        return [shard for shard in dataset.shards if shard.start < image_count]

    def run_teacher(self, samples: Tensor) -> Tensor:
        """Compute labels without the cache.

        Args:
            samples: Clean samples in the prior's space, shape (batch, C, H, W).

        Returns:
            Shape (batch, *teacher.shape), on the device.
        """
        return torch.cat([self.teacher(rgb) for rgb in self._decode_in_batches(samples)])

    def label_dataset(self) -> Tensor:
        """Write the missing label shards, and return the task's statistics of them for `Teacher.offset`."""
        with explain_out_of_memory("Lower data.batch_size."):
            self.store.write_missing_shards(
                self.subdirectory, self._compute_shard, self.teacher.hardware, "labeling", self.shards
            )
        subset = []
        for shard in self.shards:
            if shard.start < MAX_STATISTICS_IMAGES and not self.class_targets:
                labels = self._read_raw_labels(shard)
                subset.append(resize_batch(labels, (4, 4)) if labels.ndim == 4 else labels)
        offset = self.teacher.task.calibrate(torch.cat(subset)) if subset else None
        return torch.zeros(()) if offset is None else offset

    def read_samples(self, shard: range) -> Tensor:
        """Return `ImageDataset.read_samples(shard)`, through the in-memory cache."""
        return self._read_cached("samples", shard, lambda: self.builder.dataset.read_samples(shard))

    def read_labels(self, shard: range) -> Tensor:
        """Return a shard's labels with `Teacher.offset` applied, shape (len(shard), *teacher.shape)."""
        return self.teacher.calibrated(self._read_raw_labels(shard))

    def _read_raw_labels(self, shard: range) -> Tensor:
        return self._read_cached(
            "labels", shard, lambda: self.store.read_tensors(self.subdirectory, shard, "labels")["labels"]
        )

    def _read_cached(self, name: str, shard: range, read_tensor: Callable[[], Tensor]) -> Tensor:
        """Keep up to `training.window_mb` in memory, since every expert reads the same shards."""
        if (name, shard) in self._memory_cache:
            return self._memory_cache[name, shard]
        tensor = read_tensor()
        if tensor.nbytes <= self._free_cache_bytes:
            self._memory_cache[name, shard] = tensor
            self._free_cache_bytes -= tensor.nbytes
        return tensor

    def _revalidate_key(self, key: str) -> str:
        """Return a different key if a function backbone does not reproduce the labels cached under `key`."""
        # The function may depend on a file or a service that neither its code nor the probe images reveal.
        dataset, subdirectory = self.builder.dataset, f"labels-{key}"
        shards = [shard for shard in self.shards if shard.start < MAX_STATISTICS_IMAGES]
        missing = self.store.find_missing_shards(subdirectory, shards)
        missing += dataset.find_missing_shards("images", shards)
        shards = list(takewhile(lambda shard: shard not in missing, shards))
        if not shards:
            return key
        cached = torch.cat(
            [self.store.read_tensors(subdirectory, shard, "labels")["labels"] for shard in shards]
        )
        order = cached.flatten(1).sum(1).argsort(stable=True)
        indices = order[torch.linspace(0, len(order) - 1, REVALIDATION_SAMPLE_COUNT).long()].tolist()
        locations = [divmod(index, dataset.record.shard) for index in indices]
        samples = torch.stack([dataset.read_samples(shards[shard])[row] for shard, row in locations])
        recomputed = torch.cat(list(self._compute_raw_labels(samples, indices)))
        median_deviation = (cached - cached.median(0).values).abs().flatten(1).amax(1).median()
        if torch.allclose(recomputed, cached[indices], rtol=0, atol=0.05 * float(median_deviation)):
            return key
        return cache.compute_digest(key, cache.sample_values(recomputed - cached[indices]))

    def _decode_in_batches(self, samples: Tensor) -> Iterator[Tensor]:
        for batch in samples.float().split(self.recipe.data.batch_size):
            yield decode_samples(self.builder.prior, batch, self.teacher.hardware)

    def _compute_raw_labels(self, samples: Tensor, indices: Sequence[int]) -> Iterator[Tensor]:
        """Yield validated labels without the offset: per batch, or per image for an unbatched backbone."""
        for rgb in self._decode_in_batches(samples):
            for chunk in rgb.split(len(rgb) if self.teacher.backbone.batched else 1):
                labels = self.teacher.raw(chunk).cpu()
                self._check_labels(labels, indices[: len(chunk)])
                indices = indices[len(chunk) :]
                yield labels

    def _check_labels(self, labels: Tensor, indices: Sequence[int]) -> None:
        task_name, expected_shape = describe_task(self.teacher.task), (len(indices), *self.teacher.shape)
        if labels.shape != expected_shape:
            raise ModelError(
                f"{task_name} got an output of shape {tuple(labels.shape)} from its backbone, on the batch "
                f"that starts at training image {indices[0]}. Expected {expected_shape}: the backbone must "
                "return the same shape for every image."
            )
        is_finite = labels.isfinite().flatten(1).all(1)
        if not is_finite.all():
            raise NumericalError(
                f"{task_name} got values that are not finite from its backbone, on training image "
                f'{indices[int(is_finite.int().argmin())]}. Try precision="fp32".'
            )

    def _label_with_checkpoint(self, shard: range) -> Tensor:
        """Label a shard. On an error or interrupt, save the completed labels for the next run."""
        checkpoint = self.store.get_shard_path(self.subdirectory, shard).with_suffix(".unfinished")
        completed = [storage.load_tensors(checkpoint)["labels"]] if checkpoint.exists() else []
        start = sum(map(len, completed))
        remaining = self.builder.dataset.read_samples(shard)[start:]
        try:
            for labels in self._compute_raw_labels(remaining, shard[start:]) if len(remaining) else ():
                completed.append(labels)
        except BaseException:
            if completed:
                content = storage.serialize_tensors({"labels": torch.cat(completed)})
                storage.write_atomically(checkpoint, content)
            raise
        checkpoint.unlink(missing_ok=True)
        return torch.cat(completed)

    def _compute_shard(self, shard: range) -> dict[str, Tensor]:
        if self.class_targets:
            paths = self.builder.image_paths[shard.start : shard.stop]
            return {"labels": torch.stack([self.class_targets[path.parent.name] for path in paths])}
        return {"labels": self._label_with_checkpoint(shard)}
