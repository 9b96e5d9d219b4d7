"""Guidance of float32 and compiled pipelines, and the throughput of the sampling loop."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import diffusers
import numpy as np
import torch
from torch import nn

from .. import api
from ..guidance.guide import Guide
from ..hardware import Hardware
from ..pipelines import pipeline_guidance
from . import cost
from .random_weight_pipelines import SDXL, VAE_CONFIG
from .report import CheckResult

STEP_COUNT = 4
MIN_THROUGHPUT_RATIO = 0.9
SMALL_LAYERS = {"layers_per_block": 1, "norm_num_groups": 2}
SMALL_SDXL = replace(
    SDXL,
    denoiser_config={
        **SDXL.denoiser_config,
        **SMALL_LAYERS,
        "sample_size": 8,
        "down_block_types": ["DownBlock2D"] * 2,
        "up_block_types": ["UpBlock2D"] * 2,
        "block_out_channels": (8, 8),
        "transformer_layers_per_block": 1,
        "attention_head_dim": 1,
    },
    vae_config={**VAE_CONFIG, **SMALL_LAYERS, "block_out_channels": (8,) * 4, "force_upcast": True},
    image_size=64,
)
CIFAR_UNET_CONFIG = {
    "sample_size": 32,
    "block_out_channels": (128, 256, 256, 256),
    "down_block_types": ["DownBlock2D", "AttnDownBlock2D", "DownBlock2D", "DownBlock2D"],
    "up_block_types": ["UpBlock2D", "UpBlock2D", "AttnUpBlock2D", "UpBlock2D"],
    "attention_head_dim": None,
}


def check_pipeline(hardware: Hardware, is_compiled: bool) -> Iterator[CheckResult]:
    """Guide a small float32 SDXL pipeline at the default precision, with an eager or a compiled denoiser."""
    prior = SMALL_SDXL.build_prior(hardware.device, torch.float32)
    teacher = nn.Sequential(nn.Conv2d(3, 4, 3), nn.AdaptiveAvgPool2d(1), nn.Flatten())
    options = {"device": str(hardware.device), **cost.SETTINGS}
    experts = api.train(backbone=teacher, prior=prior, **options)

    def generate_image(strength: float) -> np.ndarray:
        arguments = {**prior.arguments, "output_type": "np", "generator": torch.Generator().manual_seed(0)}
        with pipeline_guidance.guided(prior.pipeline, Guide(experts, 1, strength)):
            return prior.pipeline(num_inference_steps=STEP_COUNT, **arguments).images

    guided_image = generate_image(1)
    effect = float(np.abs(guided_image - generate_image(0)).mean())
    detail = f"guidance changes pixels by {effect:.1e} on average"
    if is_compiled:
        backend = "inductor" if hardware.device.type == "cuda" else "aot_eager"  # needs no C++ compiler
        prior.pipeline.unet = torch.compile(prior.pipeline.unet, backend=backend)
        error = float(np.abs(generate_image(1) - guided_image).mean())
        is_correct = error < effect / 4
        detail += f", and compiling with {backend} by {error:.1e}"
    else:
        is_correct = effect > 0 and bool(
            api.sample(experts, 1, n=1, steps=STEP_COUNT).images.isfinite().all()
        )
    yield CheckResult("ok" if is_correct else "FAILED", detail)


def measure_throughput(hardware: Hardware) -> Iterator[CheckResult]:
    """Compare the unguided sampling rate with that of the bare denoiser, on the default prior's UNet."""
    unet = diffusers.UNet2DModel(**CIFAR_UNET_CONFIG).eval().to(hardware.device)
    pipeline = diffusers.DDPMPipeline(unet, diffusers.DDPMScheduler())
    image_count, step_count = (4, STEP_COUNT) if hardware.device.type == "cpu" else (256, cost.STEP_COUNT)
    options: dict[str, Any] = {"n": image_count, "steps": step_count, "device": str(hardware.device)}
    with cost.record_last_call(unet) as last_call:
        api.sample(None, prior=pipeline, sampling={"spacing": "trailing"}, **options)
    start = cost.read_clock(hardware.device)
    api.sample(None, prior=pipeline, sampling={"spacing": "trailing"}, **options)
    rate = image_count / (cost.read_clock(hardware.device) - start)
    args, kwargs = last_call[0]
    batch_size = len(args[0] if args else kwargs["sample"])
    with hardware.autocast():
        bare_rate = batch_size / cost.time_denoiser(unet, last_call[0], step_count, hardware.device)
    yield CheckResult(
        "ok" if rate >= MIN_THROUGHPUT_RATIO * bare_rate else "slow",
        f"{rate:.3g} images/s at {step_count} steps, bare network {bare_rate:.3g} images/s: "
        f"{rate / bare_rate:.2f}x (target {MIN_THROUGHPUT_RATIO:.2f}x)",
    )
