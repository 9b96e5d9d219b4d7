"""Validation metrics: how closely an expert matches the teacher on held-out images."""

import torch
from torch import Tensor

from ..contracts.task import GuidanceTask, compute_loss
from ..experts.manifest import Score
from ..noise import compute_alpha_sigma, create_generator
from .batches import RangeBatches

NOISY_TEACHER_IMAGES = 16
"""Noisy images per range on which the teacher itself is scored. It can cost far more than an expert."""
MAX_PERMUTATIONS = 8


def compute_standard_error(values: Tensor) -> Tensor:
    """Return the standard error of the mean of `values`, which has shape (count,)."""
    return values.std() / len(values) ** 0.5


def predict_validation_split(batches: RangeBatches) -> tuple[Tensor, Tensor, Tensor]:
    """Run the expert on the validation split.

    Args:
        batches: The expert and its noise range.

    Returns:
        Its outputs and the labels, each of shape (images, *teacher.shape), and the log SNRs, shape (images,).
    """
    examples = batches.get_validation_batches(batches.labels.recipe.data.batch_size)
    outputs = torch.cat([batches.expert.eval()(batch.sample) for batch in examples])
    labels = torch.cat([batch.labels for batch in examples])
    return outputs, labels, torch.cat([batch.sample.log_snr for batch in examples])


def compute_transfer_losses(task: GuidanceTask, outputs: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """Compute each image's transfer loss and its permutation baseline.

    Args:
        task: Defines the loss.
        outputs: Shape (images, *teacher.shape).
        labels: Same shape.

    Returns:
        The loss against the image's own label, and the mean loss against other images' labels. Each has
        shape (images,).
    """
    shifts = range(1, min(len(labels), MAX_PERMUTATIONS + 1))
    permuted_losses = [compute_loss(task, "transfer", outputs, labels.roll(shift, 0)) for shift in shifts]
    return compute_loss(task, "transfer", outputs, labels), torch.stack(permuted_losses).mean(0)


def score_expert(batches: RangeBatches) -> Score:
    """Return the validation metrics of `batches.expert`. They are empty if its range has no stored step."""
    if batches.uses_nearest_step:
        return Score()
    teacher, task = batches.labels.teacher, batches.labels.teacher.task
    outputs, labels, log_snr = predict_validation_split(batches)
    teacher_loss = teacher_agreement = None
    # These two are only reported, so they are skipped for a function backbone, whose calls may be expensive.
    if teacher.backbone.batched:
        teacher_outputs = _run_teacher_on_noisy_samples(batches, log_snr)
        teacher_labels = labels[:NOISY_TEACHER_IMAGES]
        teacher_loss = _compute_mean(compute_loss(task, "transfer", teacher_outputs, teacher_labels))
        teacher_agreement = _compute_mean(task.agreement(teacher_outputs, teacher_labels))
    losses, baseline_losses = compute_transfer_losses(task, outputs, labels)
    gains = baseline_losses - losses
    return Score(
        loss=_compute_mean(losses),
        untouched_loss=teacher_loss,
        chance_loss=_compute_mean(baseline_losses),
        agreement=_compute_mean(task.agreement(outputs, labels)),
        untouched_agreement=teacher_agreement,
        learned=bool(gains.mean() > 2 * compute_standard_error(gains)),
    )


def _run_teacher_on_noisy_samples(batches: RangeBatches, log_snr: Tensor) -> Tensor:
    clean = batches.get_validation_samples()
    alpha, sigma = compute_alpha_sigma(log_snr)
    noise = torch.randn(clean.shape, generator=create_generator("score", batches.range_index)).to(clean)
    noisy = (alpha * clean + sigma * noise)[:NOISY_TEACHER_IMAGES]
    chunks = noisy.split(1 if batches.prior.encoder else NOISY_TEACHER_IMAGES)
    return torch.cat([batches.labels.teacher(batches.prior.decode(chunk)) for chunk in chunks])


def _compute_mean(values: Tensor | None) -> float | None:
    """The result is finite, so that JSON can represent it."""
    return None if values is None else float(values.float().mean().nan_to_num(nan=torch.finfo().max))
