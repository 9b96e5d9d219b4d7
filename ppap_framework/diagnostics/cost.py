"""The time and peak memory of a pipeline under `ppap.guided`, relative to the unguided pipeline."""

import time
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import pairwise
from statistics import median
from typing import Any

import torch
from torch import nn

from .. import api
from ..config import Solver
from ..guidance.guide import Guide
from ..hardware import DTYPES, Hardware
from ..pipelines import pipeline_guidance
from ..sampling.runner import create_runner
from .random_weight_pipelines import PipelineSpec, RandomWeightPipeline, ResNet50
from .report import CheckResult

STEP_COUNT, WARMUP_STEP_COUNT = 20, 3
GUIDED_STEP_COUNT = 10
"""Random weights cannot be calibrated, so the noisier half of the steps is guided."""
MAX_TIME_RATIOS = {"readout": 1.20, "lora": 1.10}
"""The targets for the time of a guided pipeline call over that of an unguided one."""
SETTINGS: dict[str, Any] = {
    "data": {"images": 4, "steps": 3, "batch_size": 1},
    "training": {"calibrate": False, "ranges": 1, "steps": 2, "batch_size": 2},
    "guidance": {"cap": 0.1},
}


@dataclass(frozen=True)
class Cost:
    step_seconds: float
    """The median time of a step within the guidance interval."""
    total_seconds: float
    """The time of the pipeline call, including VAE decoding."""
    peak_bytes: int
    """The peak CUDA memory during the steps, or 0 on other devices."""


def read_clock(device: torch.device) -> float:
    """Return the time in seconds, after the device has finished its queued work."""
    torch.ones(1, device=device).item()  # synchronizes any type of device
    return time.perf_counter()


@contextmanager
def record_last_call(module: nn.Module) -> Iterator[deque[Any]]:
    """Yield a queue whose only element is the `(args, kwargs)` of the module's latest call."""
    calls: deque[Any] = deque(maxlen=1)
    with module.register_forward_pre_hook(lambda _, *call: calls.append(call), with_kwargs=True):
        yield calls


@torch.no_grad()
def time_denoiser(denoiser: nn.Module, call: Any, step_count: int, device: torch.device) -> float:
    """Return the seconds for `step_count` forward passes with the `(args, kwargs)` of `call`."""
    args, kwargs = call
    start = read_clock(device)
    for _ in range(step_count):
        denoiser(*args, **kwargs)
    return read_clock(device) - start


def _time_pipeline(prior: RandomWeightPipeline, device: torch.device) -> Cost:
    is_cuda = device.type == "cuda"
    timestamps, peaks = [], [0]

    def record_step(*_: Any) -> dict[str, Any]:
        timestamps.append(read_clock(device))
        if is_cuda:
            peaks.append(torch.cuda.max_memory_allocated(device))
        return {}

    options = {**prior.arguments, "output_type": "np", "generator": torch.Generator().manual_seed(0)}
    prior.pipeline(num_inference_steps=WARMUP_STEP_COUNT, **options)
    if is_cuda:
        torch.cuda.reset_peak_memory_stats(device)
    record_step()
    prior.pipeline(num_inference_steps=STEP_COUNT, callback_on_step_end=record_step, **options)
    durations = [end - start for start, end in pairwise(timestamps)]
    return Cost(median(durations[1:GUIDED_STEP_COUNT]), time.perf_counter() - timestamps[0], max(peaks))


def _time_guided_pipeline(prior: RandomWeightPipeline, kind: str, device: torch.device) -> Cost:
    options = {"kind": kind, "device": str(device), **SETTINGS}
    experts = api.train(backbone=ResNet50(), prior=prior, **options)
    levels = create_runner(prior, Solver(steps=STEP_COUNT), Hardware.select_device(str(device))).levels
    max_log_snr = (levels[GUIDED_STEP_COUNT - 1].log_snr + levels[GUIDED_STEP_COUNT].log_snr) / 2
    with pipeline_guidance.guided(prior.pipeline, Guide(experts, 1, guidance={"max_log_snr": max_log_snr})):
        return _time_pipeline(prior, device)


def measure_guidance_cost(
    spec: PipelineSpec, kinds: Sequence[str], hardware: Hardware
) -> Iterator[CheckResult]:
    """Yield the cost of the unguided pipeline, and then its relative cost with each kind of expert."""
    device = hardware.device
    if device.type == "cuda":
        torch.cuda.empty_cache()
    if device.type != "cpu" and (free_gb := _get_free_memory_gb(device)) < spec.memory_gb:
        yield CheckResult("skipped", f"Requires {spec.memory_gb} GB of device memory; {free_gb:.0f} GB free.")
        return
    prior = spec.build_prior(device, DTYPES[hardware.precision if device.type in ("cpu", "cuda") else "fp16"])
    with record_last_call(prior.denoiser) as last_call:
        unguided = _time_pipeline(prior, device)
    bare_seconds = time_denoiser(prior.denoiser, last_call[0], STEP_COUNT, device)
    memory = f", {unguided.peak_bytes / 1e9:.1f} GB" if unguided.peak_bytes else ""
    times = f"{1000 * unguided.step_seconds:.0f} ms per step, {1 / unguided.total_seconds:.3g} images/s"
    yield CheckResult("ok", f"unguided: {times}, bare network {1 / bare_seconds:.3g} images/s{memory}")
    for kind in kinds:
        guided = _time_guided_pipeline(prior, kind, device)
        time_ratio = guided.total_seconds / unguided.total_seconds
        memory = f", memory {guided.peak_bytes / unguided.peak_bytes:.2f}x" if unguided.peak_bytes else ""
        yield CheckResult(
            "ok" if time_ratio <= MAX_TIME_RATIOS[kind] else "slow",
            f"{kind}: {1 / guided.total_seconds:.3g} images/s, "
            f"guided step {guided.step_seconds / unguided.step_seconds:.2f}x, "
            f"call with {GUIDED_STEP_COUNT} of {STEP_COUNT} steps guided {time_ratio:.2f}x "
            f"(target {MAX_TIME_RATIOS[kind]:.2f}x){memory}",
        )


def _get_free_memory_gb(device: torch.device) -> float:
    if device.type == "mps":
        return (torch.mps.recommended_max_memory() - torch.mps.driver_allocated_memory()) / 1e9
    return torch.get_device_module(device).mem_get_info(device)[0] / 1e9
