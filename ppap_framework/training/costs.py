"""The measured time of a job's operations. Each is measured once and cached, so a rerun has the same plan."""

import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from ..config import Recipe
from ..contracts.expert import Expert, NoisySample
from ..errors import ResourceError
from ..experts.expert_collection import Experts
from ..files import cache, parsing, storage
from ..hardware import explain_out_of_memory
from .dataset_builder import DatasetBuilder
from .labels import Labels
from .trainer import compute_training_losses

MAX_WARMUP_SECONDS = 2
HOST_TIMING_BATCH_SIZE = 4
"""A CPU reaches its throughput with this many images. An accelerator is timed on a whole batch."""
MAX_TIMING_BATCH_SIZE = 16
"""For a training step of an expert that runs the backbone."""


def measure_seconds(function: Callable[[], Any]) -> float:
    """Time the faster of two further calls of `function`, or the first if it exceeds `MAX_WARMUP_SECONDS`."""
    durations: list[float] = []
    with explain_out_of_memory("Lower data.batch_size."):
        while len(durations) < 3 and min(durations, default=0) < MAX_WARMUP_SECONDS:
            start_time = time.perf_counter()
            function()
            durations.append(time.perf_counter() - start_time)
    return min(durations)


def get_timings_directory(builder: DatasetBuilder) -> Path:
    """Return the cache entry of the timings for the prior and dataset settings of `builder`."""
    return cache.get_cache_directory() / "timings" / builder.dataset.record.id


def _get_cached_seconds(builder: DatasetBuilder, key: Any, measure: Callable[[], float]) -> float:
    """Return rank 0's value on every rank."""
    hardware = builder.hardware
    directory = get_timings_directory(builder)
    path = directory / f"{cache.compute_digest(key, hardware.device.type)}.json"
    if hardware.rank:
        return hardware.broadcast_object(0.0)
    with suppress(ResourceError), cache.lock_path(path):  # concurrent jobs must agree on their plan
        if not path.exists():
            storage.write_json(path, measure())
            storage.write_atomically(directory / "about.txt", b"timings that determine the sizes of jobs")
    return hardware.broadcast_object(parsing.read_json(path) if path.exists() else measure())


def _get_timing_batch_size(builder: DatasetBuilder) -> int:
    batch_size = builder.data.batch_size
    return min(batch_size, HOST_TIMING_BATCH_SIZE) if builder.hardware.device.type == "cpu" else batch_size


def get_pass_seconds(builder: DatasetBuilder) -> float:
    """Return the time of one denoiser pass on one image."""
    batch_size = builder.data.batch_size
    return _get_cached_seconds(
        builder, "pass", lambda: builder.profile_steps(batch_size, 3).step_seconds / batch_size
    )


def create_random_sample(experts: Experts, expert: Expert, builder: DatasetBuilder, size: int) -> NoisySample:
    """Return a batch of `size` random inputs, shaped like the training examples of `expert`."""
    manifest, device = experts.manifest, builder.hardware.device
    map_shape = (min(builder.storage_plan.side, builder.feature_side),) * 2
    features = {
        tap: expert.condense(torch.randn(size, manifest.taps[tap], *map_shape).to(device))
        for tap in expert.taps
    }
    sample_shape = (manifest.space.shape[0], *map_shape) if features else manifest.space.shape
    x = torch.randn(size, *sample_shape).to(device)
    return NoisySample(x, x.new_zeros(size), manifest.space.image_size, builder.prior.decode, None, features)


@dataclass(frozen=True)
class Costs:
    """Seconds per image, on one process, for the prior and teacher of `labels` and the kind of `experts`."""

    experts: Experts
    labels: Labels

    @cached_property
    def pass_seconds(self) -> float:
        return get_pass_seconds(self.labels.builder)

    @cached_property
    def label_seconds(self) -> float:
        """The time to decode a sample and run the teacher."""
        labels, builder = self.labels, self.labels.builder
        batch_size = _get_timing_batch_size(builder) if labels.teacher.backbone.batched else 1
        samples = torch.zeros(batch_size, *builder.dataset.record.space.shape)
        return _get_cached_seconds(
            builder,
            labels.key,
            lambda: measure_seconds(lambda: labels.run_teacher(samples).cpu()) / batch_size,
        )

    def get_example_seconds(self, recipe: Recipe) -> float:
        """Return the time that one example adds to a training step, for the expert that `recipe` builds."""
        student = self.experts.manifest.student
        key = [
            self.labels.key,
            recipe.kind,
            self.experts.kind.settings(recipe),
            student and student.fingerprint,
        ]
        seconds = _get_cached_seconds(self.labels.builder, key, lambda: self._measure_example(recipe))
        return seconds + (self.label_seconds if self.labels.is_live else 0)

    def _measure_example(self, recipe: Recipe) -> float:
        experts, builder = self.experts, self.labels.builder
        first_tap = dict(list(experts.manifest.taps.items())[:1])
        expert = experts.build_expert(replace(experts.create_spec(first_tap), recipe=recipe)).train()
        batch_size = recipe.training.batch_size // recipe.training.accumulate
        if not expert.taps:
            batch_size = min(batch_size, MAX_TIMING_BATCH_SIZE)
        sample = create_random_sample(experts, expert, builder, batch_size)
        labels = experts.teacher.example[:1].to(sample.x.device).repeat_interleave(batch_size, 0)

        @torch.enable_grad()
        def run_training_step() -> None:
            loss = compute_training_losses(experts.task, expert(sample), labels).sum()
            if loss.requires_grad:  # the trainer reports a loss that is detached
                loss.backward()
            loss.item()  # synchronizes the device

        return measure_seconds(run_training_step) / batch_size
