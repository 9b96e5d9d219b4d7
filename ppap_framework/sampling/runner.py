"""Generating one batch from noise. `SolverLoop` serves a `Prior`; a pipeline has its own `Runner`."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from ..config import Solver
from ..contracts.prior import BasePrior, Prior
from ..errors import NumericalError
from ..files.fingerprint import hash_tensors
from ..guidance.step import DenoisingStep, StepCallback
from ..hardware import Hardware
from ..noise import Level, create_generator, sample_noise
from ..patching import upcast_to_float32, use_eval_mode
from ..priors import tap_selection
from .editing import Edit, EncodedEdit
from .solver import Stepper, compute_levels
from .vae import run_vae

PROBE_STEPS = 4
"""The length of the short run that identifies a prior."""


@dataclass(frozen=True)
class Batch:
    """The inputs of the images that are generated together."""

    generators: list[torch.Generator]
    """One for each image."""
    prompts: Sequence[str]
    """One for each image."""
    callback: StepCallback | None = None
    on_step: Callable[[], object] = lambda: None
    indices: Sequence[int] | None = None
    """Each image's index in its run, which selects its original and a pipeline's per-image arguments."""
    condition_arguments: Mapping[str, Tensor] = field(default_factory=dict)
    """Keyword arguments for `Prior.condition`."""

    @property
    def image_indices(self) -> Sequence[int]:
        return self.indices or range(len(self.prompts))


class ImageBatch(NamedTuple):
    rgb: Tensor
    """(batch, 3, H, W) in [0, 1]."""
    blanked_rows: frozenset[int] = frozenset()
    """The images that a safety checker replaced."""


@dataclass(frozen=True)
class Runner(ABC):
    """Generates batches from one prior with fixed solver settings."""

    prior: Any
    settings: Solver
    hardware: Hardware
    edit: Edit | None = None
    has_own_scheduler: ClassVar[bool] = False
    """Whether the prior's own code runs the loop, with its scheduler and a fixed batch size."""

    @property
    def denoising_strength(self) -> float:
        return self.edit.denoising_strength if self.edit else 1.0

    @property
    @abstractmethod
    def levels(self) -> list[Level]:
        """The levels at which the denoiser runs."""

    @abstractmethod
    def find_taps(self) -> tuple[str, ...]:
        """Return the names of the denoiser's modules that readouts may read."""

    @abstractmethod
    def generate_probe(self) -> tuple[Tensor, list[Tensor]]:
        """Return a few samples from fixed noise, and any other outputs that identify the prior."""

    @abstractmethod
    def describe_runtime_state(self) -> str:
        """Return a cheap digest of the state, besides weights and code, that affects the images."""

    @abstractmethod
    def _generate_samples(self, batch: Batch) -> Tensor: ...

    @abstractmethod
    def _generate_images(self, batch: Batch) -> ImageBatch: ...

    def generate_samples(self, batch: Batch) -> Tensor:
        """Return clean samples in the prior's own space, (batch, C, H, W)."""
        with self._prepare_networks():
            return self._generate_samples(batch)

    def generate_images(self, batch: Batch) -> ImageBatch:
        """Return finished images, after any upsampler, safety checker and watermarker."""
        with self._prepare_networks():
            rgb, blanked_rows = self._generate_images(batch)
        if self.edit:
            restored = self.edit.restore_unmasked_pixels(rgb, batch.image_indices)
            restored[list(blanked_rows)] = rgb[list(blanked_rows)]
            rgb = restored
        return ImageBatch(rgb, blanked_rows)

    def _encode_edit(self, batch: Batch, noise: Tensor) -> EncodedEdit:
        assert self.edit is not None
        size = self.prior.get_image_size(self.settings.size)
        return self.edit.encode_batch(self.prior, self.hardware, size, batch.image_indices, noise)

    def _prepare_networks(self) -> ExitStack:
        stack = ExitStack()
        stack.enter_context(use_eval_mode(self.prior.networks()))
        if self.hardware.precision == "fp32":
            stack.enter_context(upcast_to_float32(self.prior.networks()))
        return stack


@dataclass(frozen=True)
class SolverLoop(Runner):
    """Samples a `Prior` with the solver that `settings` names."""

    prior: Prior

    @cached_property
    def levels(self) -> list[Level]:
        return compute_levels(self.settings, self.prior.schedule, self.denoising_strength)

    def find_taps(self) -> tuple[str, ...]:
        prior, size = self.prior, self.settings.size
        if prior.taps:
            return prior.taps
        x = torch.zeros(1, *prior.get_sample_shape(size), device=self.hardware.device)
        with use_eval_mode(prior.networks()), self.hardware.autocast():
            condition = prior.condition(prior.classes[:1] or [""], 1.0, prior.get_image_size(size))
            run_forward = partial(prior.predict, x, Level(0.0), condition)
            return tap_selection.find_taps(
                prior.denoiser, run_forward, partial(prior.feature_map, x=x), x.shape[2:]
            )

    def generate_probe(self) -> tuple[Tensor, list[Tensor]]:
        settings = Solver(solver="ddim", steps=PROBE_STEPS, spacing="quadratic", size=self.settings.size)
        generators = [create_generator("probe", index) for index in range(2)]
        prompts = list(self.prior.classes[:1] or [""]) * 2
        return replace(self, settings=settings, edit=None).generate_samples(Batch(generators, prompts)), []

    def describe_runtime_state(self) -> str:
        x0, rgb = self.prior.run_test_forward(self.hardware, self.settings.size)
        return hash_tensors(x0, rgb)

    def _generate_samples(self, batch: Batch) -> Tensor:
        prior, settings = self.prior, self.settings
        cfg = prior.cfg if settings.cfg is None else settings.cfg
        with self.hardware.autocast():
            size = prior.get_image_size(settings.size)
            condition = prior.condition(batch.prompts, cfg, size, **batch.condition_arguments)
        denoise = DenoisingStep(prior, condition, self.hardware, batch.callback)
        stepper = Stepper(settings, prior.schedule, prior.variance_type, self.denoising_strength)
        x = sample_noise(prior.get_sample_shape(settings.size), batch.generators).to(self.hardware.device)
        edit = self._encode_edit(batch, x) if self.edit else None
        if edit and self.denoising_strength < 1:
            x = edit.add_noise(stepper.levels[0])
        for step, level in enumerate(stepper.levels):
            if edit:
                x = edit.restore_unmasked(x, level)
            prediction, update = denoise(x, level)
            x0 = prediction.x0
            if update is not None and edit and self.denoising_strength < 1:
                update = edit.adapt_update(update, x0, self.denoising_strength)
            if update is not None:
                x0 = x0 + stepper.get_update_weight(step, prediction.variance) * update
            x = stepper.step(step, x, x0, prediction.variance, batch.generators, prediction.x0)
            batch.on_step()
        if batch.callback:
            batch.callback.finish_batch()
        return check_samples(edit.restore_unmasked(x, None) if edit else x)

    def _generate_images(self, batch: Batch) -> ImageBatch:
        samples, upsampler = self._generate_samples(batch), self.prior.upsampler
        if upsampler is None:
            return ImageBatch(decode_samples(self.prior, samples, self.hardware))
        factor = upsampler.shape[1] // self.prior.shape[1]
        size = (samples.shape[2] * factor, samples.shape[3] * factor)
        spacing = "auto" if self.settings.spacing == "focused" else self.settings.spacing
        settings = Solver(solver="ddim", steps=upsampler.steps, spacing=spacing, size=size, cfg=1.0)
        second_stage = Batch(batch.generators, batch.prompts, condition_arguments={"low_resolution": samples})
        return SolverLoop(upsampler, settings, self.hardware).generate_images(second_stage)


def create_runner(prior: BasePrior, settings: Solver, hardware: Hardware, edit: Edit | None = None) -> Runner:
    runner_class: type[Runner] = prior.runner_class or SolverLoop
    return runner_class(prior, settings, hardware, edit)


def check_samples(samples: Tensor) -> Tensor:
    if not samples.isfinite().all():
        raise NumericalError('The samples are not finite. Lower the strength, or set precision="fp32".')
    return samples


def check_and_clamp_pixels(rgb: Tensor) -> Tensor:
    if not rgb.isfinite().all():
        raise NumericalError(
            'The prior\'s decoder returned values that are not finite. Set precision="fp32".'
        )
    return rgb.clamp(0, 1)


def decode_samples(prior: BasePrior, samples: Tensor, hardware: Hardware) -> Tensor:
    """Decode to RGB in [0, 1]."""
    return check_and_clamp_pixels(run_vae(prior.decode, samples, prior, hardware))
