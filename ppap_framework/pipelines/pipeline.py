"""Any diffusers image pipeline as a prior. The pipeline runs its own loop, with our hook attached."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

from ..config import Solver
from ..errors import InputError
from ..files.images import Size
from ..guidance.step import StopSampling
from ..hardware import Hardware
from ..noise import Level, sample_noise
from ..patching import intercept_method
from ..priors.parameterization import infer_parameterization, to_scalar
from ..sampling.runner import Batch, ImageBatch, Runner, check_and_clamp_pixels, check_samples
from ..sampling.solver import Stepper
from .adapter import PipelineAdapter
from .call_arguments import CallArguments
from .modular import describe_modular_settings, is_modular
from .pipeline_editor import PipelineEditor, count_skipped_steps
from .pipeline_hook import PipelineHook
from .probe import ProbeResult, copy_pipeline, create_probe_batch, probe_pipeline, to_rgb
from .probe_cache import describe_runtime_state, get_cached_probe
from .solver_scheduler import SolverScheduler

SOLVER_SETTINGS = {"solver", "spacing", "start_log_snr", "deterministic_from_log_snr", "eta", "extrapolation"}
"""A pipeline keeps its own scheduler unless a recipe changes one of these."""
SAFETY_FLAGS = ("nsfw_content_detected", "nsfw_detected", "watermark_detected")
"""The fields of a pipeline's output that mark the images that its safety checker blanked."""


@dataclass(frozen=True)
class PipelineRunner(Runner):
    """Generates a batch by calling the pipeline."""

    prior: "Pipeline"
    has_own_scheduler = True

    @property
    def _probe(self) -> ProbeResult:
        return self.prior.run_probe(self.settings.size)

    def _create_scheduler(self) -> SolverScheduler | None:
        if not self.settings.model_dump(include=SOLVER_SETTINGS, exclude_defaults=True):
            return None
        stepper = Stepper(self.settings, self.prior.schedule, "fixed_small")
        return SolverScheduler(stepper, infer_parameterization(self.prior.pipeline.scheduler))

    @property
    def levels(self) -> list[Level]:
        return self._scheduler_levels[self._count_skipped_steps() :]

    def _count_skipped_steps(self) -> int:
        order = getattr(self._create_scheduler() or self.prior.pipeline.scheduler, "order", 1)
        return count_skipped_steps(
            self._scheduler_levels, self.prior.schedule, self.denoising_strength, order
        )

    @cached_property
    def _scheduler_levels(self) -> list[Level]:
        key = self.settings.model_dump_json(include=set(Solver.model_fields))
        if key not in self._probe.timesteps:
            self._probe.timesteps[key] = self._read_timesteps()
        times = self._probe.timesteps[key]
        parameterization = infer_parameterization(self.prior.pipeline.scheduler)
        if parameterization.lists_final_timestep and self._create_scheduler() is None:
            times = times[:-1]
        return list(map(parameterization.get_level, times))

    def _read_timesteps(self) -> list[float]:
        """They may depend on the size and the arguments, so they are read at the first step of a call."""
        arguments = self._probe.arguments.build_arguments(self.settings, create_probe_batch(self.prior), "np")
        times: list[float] = []

        def read_timesteps(
            step: Callable[..., Any], model_output: Tensor, timestep: Any, *_: Any, **__: Any
        ) -> None:
            all_times = pipe.scheduler.timesteps.tolist()
            times.extend(all_times[all_times.index(to_scalar(timestep)) :])
            raise StopSampling

        with (
            copy_pipeline(self.prior, self._create_scheduler()) as pipe,
            intercept_method(pipe.scheduler, "step", read_timesteps),
            suppress(StopSampling),
        ):
            pipe(**arguments)
        return times

    def find_taps(self) -> tuple[str, ...]:
        return self.prior.taps or self._probe.taps

    def generate_probe(self) -> tuple[Tensor, list[Tensor]]:
        probe = self.prior.run_uncached_probe(self.settings.size)
        return probe.sample, [probe.image]

    def describe_runtime_state(self) -> str:
        return describe_runtime_state(self.prior)

    def _generate_samples(self, batch: Batch) -> Tensor:
        return self._call_pipeline(batch, "latent" if self._probe.vae else "np")[0]

    def _generate_images(self, batch: Batch) -> ImageBatch:
        _, output = self._call_pipeline(batch, "np")
        flag_lists = [flags for name in SAFETY_FLAGS if (flags := getattr(output, name, None)) is not None]
        blanked_rows = frozenset(row for flags in flag_lists for row, flag in enumerate(flags) if flag)
        return ImageBatch(check_and_clamp_pixels(to_rgb(output[0])), blanked_rows)

    def _call_pipeline(self, batch: Batch, output_type: str) -> tuple[Tensor, Any]:
        """Return the finished samples and the pipeline's output."""
        arguments = self._probe.arguments.build_arguments(self.settings, batch, output_type)
        create_editor = self._prepare_editor(batch)
        with (
            copy_pipeline(self.prior, self._create_scheduler()) as pipe,
            PipelineHook(
                self.prior,
                lambda _: batch.callback,
                len(batch.prompts),
                lambda _: batch.on_step(),
                batch.generators,
                self.hardware,
            ) as hook,
        ):
            hook.add_scheduler(pipe.scheduler)
            with create_editor(pipe.scheduler):
                output = pipe(**arguments)
            samples = hook.get_samples()
            hook.finish_batch()
        return check_samples(samples), output

    def _prepare_editor(self, batch: Batch) -> Callable[[Any], AbstractContextManager[Any]]:
        """Return a function of the scheduler. This part may call the pipeline, so it precedes the hook."""
        if self.edit is None:
            return nullcontext
        # Copies of the generators leave the pipeline's own noise as it is without an edit.
        generators = [generator.clone_state() for generator in batch.generators]
        edit = self._encode_edit(batch, sample_noise(self._probe.layout.shape, generators))
        return partial(
            PipelineEditor, self.prior, self._probe, edit, self._scheduler_levels, self._count_skipped_steps()
        )


class Pipeline(PipelineAdapter):
    """Use a diffusers pipeline as a prior, with extra arguments for each of its calls.

    For a family that is not recognized, a subclass overrides `find_denoiser`, `layout` or `feature_map`.

    Args:
        pipeline: A loaded image pipeline, which may be a `ModularPipeline`.
        **arguments: Passed to each call, as in `ppap.Pipeline(pipe, image=edges, negative_prompt="blurry")`.
            A list of images or prompts that the pipeline takes per prompt is assigned round-robin.
    """

    runner_class = PipelineRunner

    def __init__(self, pipeline: Any, **arguments: Any) -> None:
        super().__init__(pipeline)
        self.arguments = arguments
        self._call_arguments = CallArguments(pipeline, self.denoiser, arguments)
        self.classes = [str(index) for index in range(self._call_arguments.class_count)]
        self.conditional = self._call_arguments.accepts_prompts or bool(self.classes)
        self._probes: dict[Size | None, ProbeResult] = {}
        self._uncached_probes: dict[Size | None, ProbeResult] = {}

    def check_behavior(self, hardware: Hardware, size: Size | None) -> None:
        self._probes.clear()  # the pipeline may have been moved or changed
        self._uncached_probes.clear()
        self.run_probe(size)

    def run_probe(self, size: Size | None) -> ProbeResult:
        """Return the result of a short call at this image size. Its `sample` and `image` may be stale."""
        if size not in self._probes:
            run_probe = partial(self.run_uncached_probe, size)
            self._probes[size] = get_cached_probe(self, self._call_arguments, size, run_probe)
        return self._probes[size]

    def run_uncached_probe(self, size: Size | None) -> ProbeResult:
        """Return the result of a short call that was made since the last `check_behavior`."""
        if size not in self._uncached_probes:
            self._uncached_probes[size] = probe_pipeline(self, self._call_arguments, size)
        return self._uncached_probes[size]

    @property
    def _any_probe(self) -> ProbeResult:
        return next(iter(self._probes.values()), None) or self.run_probe(None)

    @property
    def shape(self) -> tuple[int, int, int]:  # type: ignore[override]
        return self.get_sample_shape()

    @property
    def downscale(self) -> int:  # type: ignore[override]
        return self._any_probe.downscale

    @property
    def device(self) -> torch.device:
        """The execution device. Offloaded weights are stored elsewhere."""
        return self.pipeline._execution_device

    def get_image_size(self, size: Size | None = None) -> Size:
        _, height, width = self.get_sample_shape(size)
        return height * self.downscale, width * self.downscale

    def get_sample_shape(self, size: Size | None = None) -> tuple[int, int, int]:
        return self.run_probe(size).layout.shape

    def decode(self, samples: Tensor) -> Tensor:
        vae = None if self.vae is None else self._any_probe.vae
        return super().decode(vae.decode(samples) if vae else samples)

    def encode(self, rgb: Tensor) -> Tensor:
        vae = self._any_probe.vae
        if vae and not hasattr(self.vae, "encode"):
            raise InputError(
                f"This pipeline cannot encode RGB images: {type(self.vae).__name__} has no `encode`."
            )
        return vae.encode(rgb * 2 - 1) if vae else super().encode(rgb)

    def settings(self) -> Any:
        config = {key: value for key, value in self.pipeline.scheduler.config.items() if key[0] != "_"}
        modular_settings = describe_modular_settings(self.pipeline) if is_modular(self.pipeline) else []
        return [type(self.pipeline.scheduler).__name__, config, self.arguments, *modular_settings]
