"""Builds the training dataset, by sampling the prior or by encoding a directory of images."""

import math
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from importlib.resources import files
from pathlib import Path

import torch
from torch import Tensor

from .. import registry
from ..config import Data
from ..contracts.latents import LatentSpec
from ..contracts.prior import BasePrior
from ..errors import InputError, NumericalError
from ..files import cache, images, parsing, storage
from ..hardware import Hardware, explain_out_of_memory
from ..noise import create_generator
from ..sampling.prior_identity import identify_prior
from ..sampling.runner import Batch, create_runner
from .image_dataset import DATASET_RECORD_FILE, DatasetRecord, ImageDataset
from .recorder import FeatureRecorder, FeatureStoragePlan, StepProfiler, StopSampling

MIN_IMAGE_FILES = 4
SETTINGS_HASHED_AFTER_RESOLUTION = {"folder", "prompts", "prompted", "taps", "feature_size", "feature_mb"}
"""The dataset id includes the files, prompts, layers and storage plan that these settings resolve to."""
UNHASHED_SETTINGS = {
    "images", "budget", "map_factor", "labelled", "batch_size", "held_out", "map_size", "max_gb"
}  # fmt: skip
"""Settings that do not affect any stored image."""


def read_prompts(path: Path | None) -> list[str]:
    """Read one prompt per line from `path`, or from the built-in list if it is None."""
    built_in_path = Path(str(files("ppap_framework.presets"))) / "prompts.txt"
    return parsing.read_lines(path.expanduser() if path else built_in_path)


def _resolve_prompts(prior: BasePrior, data: Data) -> list[str]:
    if data.prompts and not prior.conditional:
        raise InputError("data.prompts is set, but this prior takes no prompts.")
    uses_text = prior.conditional and data.prompted and not prior.classes and not data.folder
    prompts = read_prompts(data.prompts) if data.prompts or uses_text else list(prior.classes) or [""]
    if prior.classes and (unknown := set(prompts) - set(prior.classes)):
        raise InputError(
            f"data.prompts: {min(unknown)!r} is not valid. The prompts of a class-conditional prior must be "
            "its classes."
        )
    return prompts


def _list_shuffled_images(directory: Path, seed: int) -> list[Path]:
    paths = images.files_under(directory)
    if len(paths) < MIN_IMAGE_FILES:
        raise InputError(f"{directory} has {len(paths)} images. Training needs at least {MIN_IMAGE_FILES}.")
    return [paths[index] for index in torch.randperm(len(paths), generator=create_generator("order", seed))]


class DatasetBuilder:
    """Resolves a dataset's id and layout on construction. `build_dataset` writes its missing shards.

    Args:
        prior: Generates or encodes the images.
        data: The recipe's `data` section.
        seed: Seeds the noise, and the order of prompts and files.
        hardware: Device, precision and processes.
        output_directory: Location of the dataset. By default, an entry in the cache.
    """

    def __init__(
        self,
        prior: BasePrior,
        data: Data,
        seed: int,
        hardware: Hardware,
        output_directory: Path | None = None,
    ) -> None:
        self.prior, self.data, self.seed, self.hardware = prior, data, seed, hardware
        self.runner = create_runner(prior, data, hardware)
        self.image_size = prior.get_image_size(data.size)
        self.prior_identity = hardware.broadcast_object(identify_prior(prior, hardware, data.size))
        self.prompts = _resolve_prompts(prior, data)
        self.image_paths: list[Path] = []
        self.taps: tuple[str, ...] = ()
        self.storage_plan = FeatureStoragePlan((), data.feature_size, 0)
        self.feature_side = data.feature_size
        """The longest side of the first layer's feature map, if it is known."""
        source_directory = data.folder and data.folder.expanduser()
        self.is_prebuilt = bool(source_directory and (source_directory / DATASET_RECORD_FILE).exists())
        """Whether `data.folder` is the output of `ppap.generate`. Such a dataset is never written to."""
        if source_directory and self.is_prebuilt:
            self.dataset = ImageDataset.open(source_directory)
            return
        if source_directory:
            self.image_paths = _list_shuffled_images(source_directory, seed)
        self.taps = self.runner.find_taps() if data.taps is None else data.taps
        features = self.profile_steps(1, 1).features if self.taps else {}
        shapes = {name: tensor.shape[1:] for name, tensor in features.items()}
        if shapes:
            self.feature_side = max(shapes[self.taps[0]][1:])
            self.storage_plan = FeatureStoragePlan.within_budget(
                self.runner.levels, list(shapes.values()), data.feature_size, data.feature_mb
            )
        record = DatasetRecord(
            id=self._compute_dataset_id(),
            images=len(self.image_paths) or data.images or data.budget,
            shard=data.shard,
            prior=self.prior_identity.source,
            space=LatentSpec.from_prior(prior, data.size),
            taps={tap: shapes[tap][0] for tap in self.taps},
            levels=tuple(self.runner.levels[step].log_snr for step in self.storage_plan.steps),
            feature_size=self.storage_plan.side,
        )
        directory = output_directory or cache.get_cache_directory() / "sets" / record.id
        self.dataset = ImageDataset(directory, record)

    def _compute_dataset_id(self) -> str:
        plugin_version = registry.get_plugin_version("priors", self.prior.reference)
        file_stats = [(path.resolve(), path.stat()) for path in self.image_paths]
        return cache.compute_digest(
            self.data.model_dump(exclude=SETTINGS_HASHED_AFTER_RESOLUTION | UNHASHED_SETTINGS),
            [self.prior_identity.source.fingerprint, plugin_version, cache.get_code_versions()],
            [self.seed, self.taps, self.storage_plan, self.prompts, self.hardware.precision],
            [(path, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for path, stat in file_stats],
        )

    @property
    def has_automatic_size(self) -> bool:
        """Whether neither `data.images` nor `data.folder` fixes the number of images."""
        return not (self.data.images or self.data.folder)

    @property
    def bytes_per_image(self) -> int:
        """Disk space of one sample and its features."""
        space = self.dataset.record.space
        return math.prod(space.shape) * (2 if space.is_latent else 1) + self.storage_plan.bytes_per_image

    def set_image_count(self, image_count: int) -> None:
        """Resize the dataset. A smaller dataset is a prefix of a larger one, so they share shards."""
        record = self.dataset.record.model_copy(update={"images": image_count})
        self.dataset = ImageDataset(self.dataset.directory, record)

    def profile_steps(self, batch_size: int, step_count: int) -> StepProfiler:
        """Run the first `step_count` sampling steps of a batch, and return their profiler."""
        profiler = StepProfiler(self.taps, step_count)
        generators = [create_generator("probe", index) for index in range(batch_size)]
        with suppress(StopSampling), explain_out_of_memory("Lower data.batch_size."):
            self.runner.generate_samples(Batch(generators, self.prompts[:1] * batch_size, profiler))
        return profiler

    def build_dataset(self) -> ImageDataset:
        """Write the record and the missing shards, and return the complete dataset."""
        dataset = self.dataset
        if self.is_prebuilt:
            return dataset
        for shard in dataset.find_missing_shards("images"):
            for path in self.image_paths[shard.start : shard.stop]:
                images.check_image_file(path)
        if not self.hardware.rank:
            storage.write_json(
                dataset.directory / DATASET_RECORD_FILE, dataset.record.model_dump(mode="json")
            )
        description = "reading" if self.image_paths else "generating"
        with explain_out_of_memory("Lower data.batch_size."):
            dataset.write_missing_shards("images", self._compute_shard, self.hardware, description)
        return dataset

    def _compute_shard(self, shard: range) -> dict[str, Tensor]:
        size = self.data.batch_size
        batches = [self._compute_batch(shard[start : start + size]) for start in range(0, len(shard), size)]
        return {name: torch.cat([batch[name] for batch in batches]) for name in batches[0]}

    def _compute_batch(self, indices: Sequence[int]) -> dict[str, Tensor]:
        samples = self._encode_images(indices) if self.image_paths else None
        recorder = FeatureRecorder(self.taps, self.storage_plan, samples)
        if samples is None or self.taps:
            generators = [create_generator("data", self.seed, index) for index in indices]
            prompts = [self._shuffled_prompts[index % len(self.prompts)] for index in indices]
            generated = self.runner.generate_samples(Batch(generators, prompts, recorder))
            samples = generated if samples is None else samples
        return {"samples": self.dataset.to_storage_dtype(samples).cpu(), **recorder.tensors}

    def _encode_images(self, indices: Sequence[int]) -> Tensor:
        rgb_images = (images.photo(self.image_paths[index], self.image_size)[None] for index in indices)
        samples = torch.cat([self.prior.encode(rgb.to(self.hardware.device)).float() for rgb in rgb_images])
        if not samples.isfinite().all():
            raise NumericalError("The prior's encoder returned non-finite values. Load the VAE in float32.")
        return samples

    @cached_property
    def _shuffled_prompts(self) -> list[str]:
        order = torch.randperm(len(self.prompts), generator=create_generator("order", self.seed))
        return [self.prompts[index] for index in order.tolist()]
