"""A user's own loss on the expert's output, in place of the task's loss and target."""

import math
from collections.abc import Callable
from copy import copy

import torch
from torch import Tensor

from ..contracts.rule import UNIT_LOSS_SCALE
from ..contracts.task import GuidanceTask
from ..errors import InputError, format_exception
from ..experts.calibration_record import Calibration
from ..experts.expert_collection import Experts
from ..files.images import resize_batch

REFERENCE_COUNT = 64
"""The number of synthetic outputs on which the loss's standard deviation is measured."""

Loss = Callable[[Tensor], Tensor]


def replace_task_loss(experts: Experts, task: GuidanceTask, loss: Loss) -> GuidanceTask:
    """Return a copy of `task` with no target and no metric, which calls `loss` on the experts' device."""

    def compute_loss(output: Tensor, target: Tensor) -> Tensor:
        try:
            values = loss(output.to(experts.teacher.hardware.device))
        except Exception as error:
            raise InputError(
                f"loss fails on an output shaped {tuple(output.shape)} ({format_exception(error)})."
            ) from error
        if not isinstance(values, Tensor) or values.shape != output.shape[:1]:
            found = tuple(values.shape) if isinstance(values, Tensor) else type(values).__name__
            raise InputError(f"loss must return one value for each image, shaped (batch,), not {found}.")
        return values.to(output.device)

    task = copy(task)
    vars(task).update(
        guidance_loss=compute_loss,
        make_target=lambda value, teacher: torch.zeros(teacher.shape),
        restrict=lambda target, mask: target,
        agreement=lambda output, reference: None,
        satisfied=lambda output, target: None,
    )
    return task


def rescale_calibration(
    calibration: Calibration, loss: Loss, shape: tuple[int, ...], device: torch.device
) -> Calibration:
    """Adapt a calibration to `loss`, so that multiplying or shifting the loss does not change the images.

    As for a task's own loss, `scale` is inversely proportional to the loss's standard deviation. That is
    measured on Gaussian outputs of this `shape` with the experts' mean and variance. The minimum of the loss
    is not known, so there is no Polyak limit.
    """
    generator = torch.Generator().manual_seed(0)
    noise = torch.randn(REFERENCE_COUNT, shape[0], *[2] * len(shape[1:]), generator=generator)
    if len(shape) == 3:
        noise = resize_batch(noise, (shape[1], shape[2]))
    outputs = (calibration.output_mean + calibration.output_std * noise).to(device)
    with torch.no_grad():
        losses = torch.cat([loss(pair) for pair in outputs.split(2)])
    std = float(losses[losses.isfinite()].std())
    scale = UNIT_LOSS_SCALE / std if 0 < std < math.inf else None
    return calibration.model_copy(update={"scale": scale, "max_polyak_ratio": None})
