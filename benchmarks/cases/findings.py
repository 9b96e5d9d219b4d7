"""The paper's comparisons at CIFAR scale: LoRA experts on the ResNet-20, with the paper's rule and sampler.

Each case trains for the same number of steps in all, on equal ranges. Our linear denoiser is off, since it
knows the noise level.
"""

from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch

from cases.classes import train_resnet20_experts
from harness import BenchmarkRunner
from ppap_framework.config import merge_settings
from ppap_framework.files.images import to_pil
from training_free import Likelihood, PlugAndPlay

STEPS, IMAGES = 1000, 1536


def _get_paper_settings(experts: int = 5) -> dict[str, Any]:
    return {
        "kind": "lora",
        "data": {"images": IMAGES},
        "training": {"ranges": experts, "steps": STEPS // experts},
        "lora": {"denoise": False, "blend": 0, "softness": 0, "views": 1},
        "guidance": {"rule": "constant", "scale": 7.5, "min_log_snr": None, "max_log_snr": None},
        "sampling": {"solver": "ddim", "steps": 25, "spacing": "leading"},
    }


def run_ablation(runner: BenchmarkRunner, experts: int = 5, strength: float = 1.0, **changes: Any) -> None:
    trained = train_resnet20_experts(runner, **merge_settings(_get_paper_settings(experts), changes))
    runner.report_classes(runner.sample(trained, runner.expected.tolist(), strength=strength).images)


def run_supervised(runner: BenchmarkRunner) -> None:
    """As many labelled real images as the other cases generate."""
    photos, labels = (each[:IMAGES] for each in runner.data_source.load_images("train"))
    with TemporaryDirectory() as temporary_directory:
        for index, (photo, label) in enumerate(zip(photos, labels.tolist(), strict=True)):
            Path(temporary_directory, str(label)).mkdir(exist_ok=True)
            to_pil(photo).save(Path(temporary_directory, str(label), f"{index}.png"))
        run_ablation(runner, data={"folder": temporary_directory, "labelled": True, "taps": []})


def run_plug_and_play(runner: BenchmarkRunner) -> None:
    torch.manual_seed(runner.seed)
    teacher, batches = (
        runner.data_source.load_resnet(20),
        runner.expected.to(runner.device).split(runner.batch_size),
    )
    with runner.hardware.autocast():
        parts = [PlugAndPlay()(runner.prior, Likelihood(teacher), expected) for expected in batches]
    runner.report_classes(torch.cat(parts))


CASES = {
    "naive": partial(run_ablation, kind="naive"),
    "denoised": partial(run_ablation, kind="denoised"),
    **{f"experts-{count}": partial(run_ablation, experts=count) for count in (1, 2, 5, 10)},
    "supervised": run_supervised,
    "time-conditioned": partial(run_ablation, experts=1, lora={"time_conditioned": True}),
    "full-fine-tune": partial(run_ablation, lora={"tune": "all"}, training={"learning_rate": 5e-4}),
    **{f"strength-{strength}": partial(run_ablation, strength=strength) for strength in (0.25, 4)},
    "ddpm-250": partial(run_ablation, sampling={"solver": "ddpm", "steps": 250, "spacing": "linspace"}),
    "plug-and-play": run_plug_and_play,
}
