"""Train and sample on a Gaussian mixture, whose class-conditional distribution is known exactly."""

import time
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from .. import api
from ..priors.mixture import MixturePrior
from .report import CheckResult

MIN_ACCURACY = 0.85
IMAGE_SIZE, COMPONENT_STD, IMAGE_COUNT = 8, 0.1, 48
SETTINGS: dict[str, Any] = {
    "data": {"images": 192, "steps": 12, "spacing": "trailing", "shard": 192, "batch_size": 192},
    "training": {
        "calibrate": False,
        "ranges": (0.0, -2.0, -5.0),
        "steps": 40,
        "batch_size": 32,
        "learning_rate": 1e-2,
    },
    "sampling": {"steps": 24, "spacing": "quadratic", "batch_size": IMAGE_COUNT},
    "guidance": {"cap": 0.6, "scale": 20},
}


def _create_teacher(means: Tensor) -> nn.Module:
    """Return a linear classifier whose logit at a component's mean is 8 higher than its other logits."""
    vectors = means.flatten(1)
    head = nn.Linear(vectors.shape[1], len(means)).requires_grad_(False)
    head.weight.copy_(8 * torch.linalg.pinv(vectors - vectors.mean(0), rtol=1e-4).T)
    head.bias.copy_(-head.weight @ vectors.mean(0))
    return nn.Sequential(nn.Flatten(), head)


def check_guidance(kind: str, device: torch.device, precision: str) -> Iterator[CheckResult]:
    """Check that guided samples have the target class and its variance, independently of their batch."""
    prior = MixturePrior(IMAGE_SIZE, spread=COMPONENT_STD)
    means = prior.denoiser.means.detach() / 2 + 0.5
    prior.denoiser.to(device)
    options = {"kind": kind, "device": str(device), "precision": precision, **SETTINGS}
    experts = api.train(backbone=_create_teacher(means), prior=prior, **options)
    targets = torch.arange(IMAGE_COUNT) % len(means)
    images = api.sample(experts, targets.tolist()).images
    single_image = api.sample(experts, targets[:1].tolist()).images[0]

    components = torch.cdist(images.flatten(1), means.flatten(1)).argmin(1)
    accuracy = float((components == targets).float().mean())
    std_ratio = float(2 * (images - means[components]).std() / COMPONENT_STD)
    batch_error = float((single_image - images[0]).abs().max())
    tolerance = 2e-3 if precision == "fp32" else 5e-2
    is_correct = accuracy >= MIN_ACCURACY and 0.7 <= std_ratio <= 1.3 and batch_error <= tolerance
    yield CheckResult(
        "ok" if is_correct else "FAILED",
        f"accuracy {accuracy:.0%}, standard deviation {std_ratio:.2f}x the true one, "
        f"maximum difference at batch size 1 {batch_error:.1e}",
    )


def check_default_job(device: torch.device) -> Iterator[CheckResult]:
    """Check `ppap.run` with the default settings and precision, including calibration."""
    prior = MixturePrior(IMAGE_SIZE, spread=COMPONENT_STD)
    means = prior.denoiser.means.detach() / 2 + 0.5
    prior.denoiser.to(device)
    targets = torch.arange(IMAGE_COUNT) % len(means)
    start = time.perf_counter()
    options: dict[str, Any] = {"backbone": _create_teacher(means), "prior": prior, "device": str(device)}
    images = api.run("classifier", targets.tolist(), **options).images
    components = torch.cdist(images.flatten(1), means.flatten(1)).argmin(1)
    accuracy = float((components == targets).float().mean())
    detail = f"accuracy {accuracy:.0%}, {time.perf_counter() - start:.0f} s"
    yield CheckResult("ok" if accuracy >= MIN_ACCURACY else "FAILED", detail)
