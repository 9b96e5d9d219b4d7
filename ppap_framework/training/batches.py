"""Training and validation batches for one noise range."""

import math
from collections.abc import Sequence
from functools import cached_property

import torch
from torch import Tensor

from ..contracts.expert import Examples, Expert, NoisySample
from ..contracts.task import compute_loss
from ..contracts.transforms import flip_and_shift
from ..noise import NoiseRanges, compute_alpha_sigma, create_generator
from .labels import Labels

Columns = dict[str, Tensor]
"""Tensors by name, each of shape (images, ...). Features have shape (images, stored steps, ...)."""
UNIFORMS_PER_EXAMPLE = 5
"""Random numbers in [0, 1): one for the noise level, one for the noise seed, three for augmentation."""
MAX_FLIP_LOSS_RATIO = 0.25
MAX_DEVICE_MEMORY_FRACTION = 0.25
"""Of the free memory. The rest is left for the activations of a training step."""


def is_flip_invariant(labels: Labels) -> bool:
    """Return whether a horizontal flip changes a label much less than substituting another image does."""
    teacher = labels.teacher
    if teacher.example.ndim != 2 or labels.builder.dataset.record.space.is_latent:
        return False
    samples = labels.read_samples(labels.shards[0])[:16].float()
    if len(samples) < 2:
        return False
    original, flipped = labels.run_teacher(samples), labels.run_teacher(samples.flip(-1))
    minimum_loss, flipped_loss, permuted_loss = (
        compute_loss(teacher.task, "transfer", output, original).mean()
        for output in (original, flipped, original.roll(1, 0))
    )
    return bool(flipped_loss - minimum_loss < MAX_FLIP_LOSS_RATIO * (permuted_loss - minimum_loss))


def _move_if_it_fits(columns: Columns, device: torch.device) -> Columns:
    """Keep a window on a GPU that has room for it, so that a step copies no batch from the host."""
    size = sum(tensor.nbytes for tensor in columns.values())
    if device.type != "cuda" or size > MAX_DEVICE_MEMORY_FRACTION * torch.cuda.mem_get_info(device)[0]:
        return columns
    return {name: tensor.to(device) for name, tensor in columns.items()}


class RangeBatches:
    """Builds the batches of one expert. A batch depends only on the seed, the step and the process rank.

    An expert that reads denoiser features gets those stored for the steps in its noise range. Any other
    expert gets clean samples with newly sampled noise.

    Args:
        labels: The labeled dataset.
        expert: The module that the batches are for.
        ranges: The noise ranges of all experts.
        range_index: Index into `ranges`.
        augment: Whether to flip and shift the training images.
    """

    def __init__(
        self, labels: Labels, expert: Expert, ranges: NoiseRanges, range_index: int, augment: bool = False
    ) -> None:
        self.labels, self.expert, self.range_index, self.augment = labels, expert, range_index, augment
        self.dataset, self.prior = labels.builder.dataset, labels.builder.prior
        self.settings, self.hardware = labels.recipe.training, labels.teacher.hardware
        low, high = ranges.get_bounds(range_index)
        self.timestep_bounds = (self.prior.schedule.timestep(high), self.prior.schedule.timestep(low))
        log_snrs = self.dataset.record.levels if expert.taps else ()
        self.stored_steps = [step for step, log_snr in enumerate(log_snrs) if low <= log_snr < high]
        self.uses_nearest_step = bool(log_snrs) and not self.stored_steps
        """Whether the range contains no stored step, so that the nearest one outside it is used."""
        if self.uses_nearest_step:
            distances = [max(low - log_snr, log_snr - high) for log_snr in log_snrs]
            self.stored_steps = [distances.index(min(distances))]
        self._window_index = -1
        self._window: Columns = {}

    def get_training_batch(self, step: int, subset: slice = slice(None), size: int | None = None) -> Examples:
        """Return this process's examples for an optimizer step.

        Args:
            step: Index of the optimizer step.
            subset: Selects a micro-batch for gradient accumulation.
            size: Number of examples before `subset` applies. By default, this process's portion of
                `training.batch_size`.

        Returns:
            Noisy samples and their labels, on the device.
        """
        columns = self._load_window(step)
        generator = create_generator("train", self.settings.seed, self.range_index, step, self.hardware.rank)
        size = size or len(self.hardware.split_between_processes(range(self.settings.batch_size)))
        row_count = len(next(iter(columns.values())))
        rows = torch.randint(row_count, (size,), generator=generator)
        uniforms = torch.rand(size, UNIFORMS_PER_EXAMPLE, generator=generator, dtype=torch.float64)
        return self._build_examples(columns, rows[subset], uniforms[subset], self.augment)

    def get_validation_batches(self, batch_size: int) -> list[Examples]:
        """Return one example per validation image, in batches of `batch_size`."""
        columns = self._validation_columns
        row_count = len(columns["labels"])
        generator = create_generator("score", self.settings.seed, self.range_index)
        uniforms = torch.rand(row_count, UNIFORMS_PER_EXAMPLE, generator=generator, dtype=torch.float64)
        batches = torch.arange(row_count).split(batch_size)
        return [self._build_examples(columns, rows, uniforms[rows], augment=False) for rows in batches]

    def get_validation_samples(self) -> Tensor:
        """Return the clean validation samples on the device, shape (images, C, H, W)."""
        return self._validation_columns["clean"].to(self.hardware.device, torch.float32)

    def _load_columns(self, shards: Sequence[range], is_validation: bool) -> Columns:
        """Load the validation rows or the training rows of `shards`."""
        chunks = []
        for shard in shards:
            columns = {}
            if is_validation or not self.stored_steps or self.labels.is_live:
                columns["clean"] = self.labels.read_samples(shard)
            if is_validation or not self.labels.is_live:
                columns["labels"] = self.labels.read_labels(shard)
            for name in ("x", *self.expert.taps) if self.stored_steps else ():
                features = [self.dataset.read_features(shard, f"{step}/{name}") for step in self.stored_steps]
                if name != "x":  # bfloat16, because activations can overflow float16
                    features = [self.expert.condense(tensor).bfloat16() for tensor in features]
                columns[name] = torch.stack(features, 1)
            boundary = max(self.labels.validation_count - shard.start, 0)
            rows = slice(boundary) if is_validation else slice(boundary, None)
            chunks.append({name: tensor[rows] for name, tensor in columns.items()})
        return {name: torch.cat([chunk[name] for chunk in chunks]) for name in chunks[0]}

    @cached_property
    def _validation_columns(self) -> Columns:
        shards = [shard for shard in self.dataset.shards if shard.start < self.labels.validation_count]
        return self._load_columns(shards, is_validation=True)

    @cached_property
    def _training_shards(self) -> Sequence[range]:
        shards = [shard for shard in self.dataset.shards if shard.stop > self.labels.validation_count]
        return self.hardware.split_between_processes(shards) or shards

    @cached_property
    def _shards_per_window(self) -> int:
        columns = self._validation_columns
        names = columns.keys() - {"clean"} if self.stored_steps else columns.keys()
        shard_bytes = sum(columns[name][0].nbytes for name in names) * self.dataset.record.shard
        return max(1, (self.settings.window_mb << 20) // shard_bytes)

    def _load_window(self, step: int) -> Columns:
        """Return the shards that are in memory at `step`. An epoch makes one pass over each window."""
        settings, shards = self.settings, self._training_shards
        window_count = math.ceil(len(shards) / self._shards_per_window)
        window_images = self._shards_per_window * self.dataset.record.shard * self.hardware.process_count
        steps_per_window = min(math.ceil(window_images / settings.batch_size), settings.steps // window_count)
        window_index = step // max(1, steps_per_window) if window_count > 1 else 0
        if window_index != self._window_index:
            self._window = {}  # free the previous window before the next one loads
            epoch, offset = divmod(window_index, window_count)
            generator = create_generator("order", settings.seed, self.range_index, epoch)
            indices = torch.randperm(len(shards), generator=generator)[offset::window_count].sort().values
            columns = self._load_columns([shards[index] for index in indices], is_validation=False)
            self._window = _move_if_it_fits(columns, self.hardware.device)
            self._window_index = window_index
        return self._window

    def _build_examples(self, columns: Columns, rows: Tensor, uniforms: Tensor, augment: bool) -> Examples:
        """`rows` has shape (batch,), and `uniforms` (batch, UNIFORMS_PER_EXAMPLE)."""
        device, image_size = self.hardware.device, self.dataset.record.space.image_size
        clean = columns["clean"][rows].to(device, torch.float32) if "clean" in columns else None
        if augment and clean is not None:
            pairs = zip(clean, uniforms[:, 2:].tolist(), strict=True)
            clean = torch.stack([flip_and_shift(image, *parameters) for image, parameters in pairs])
        if "labels" in columns or clean is None:
            labels = columns["labels"][rows].to(device)
        else:
            labels = self.labels.run_teacher(clean)

        if self.stored_steps:
            step_indices = (uniforms[:, 0] * len(self.stored_steps)).long()
            log_snrs = torch.tensor([self.dataset.record.levels[step] for step in self.stored_steps])
            log_snr = log_snrs[step_indices].to(device)
            names = ("x", *self.expert.taps)
            features = {name: columns[name][rows, step_indices].to(device, torch.float32) for name in names}
            sample = NoisySample(features.pop("x"), log_snr, image_size, self.prior.decode, None, features)
            return Examples(sample, labels, None)

        assert clean is not None
        first_timestep, last_timestep = self.timestep_bounds
        timesteps = first_timestep + uniforms[:, 0] * (last_timestep - first_timestep)
        log_snr = torch.from_numpy(self.prior.schedule.log_snr(timesteps.numpy())).float().to(device)
        alpha, sigma = compute_alpha_sigma(log_snr)
        generator, noise = torch.Generator(device), torch.empty_like(clean)
        for image_noise, seed in zip(noise, (uniforms[:, 1] * 2**53).long().tolist(), strict=True):
            image_noise.normal_(generator=generator.manual_seed(seed))
        sample = NoisySample(alpha * clean + sigma * noise, log_snr, image_size, self.prior.decode)
        return Examples(sample, labels, clean, augment)
