"""The training loop: minimize transfer_loss(expert(x_t), teacher(x_0)) over one noise range."""

import time
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.optim import AdamW
from tqdm import tqdm

from ..config import Training
from ..contracts.expert import Expert
from ..contracts.task import GuidanceTask, compute_loss, describe_task
from ..contracts.teacher import Teacher
from ..errors import InputError, NumericalError
from ..files import storage
from ..hardware import create_accelerator
from ..noise import create_generator
from .batches import RangeBatches

CHECKPOINT_INTERVAL_SECONDS = 60.0
LOG_INTERVAL_STEPS = 25
"""Losses are read at this interval, because each read synchronizes the device."""


def check_trackers(names: tuple[str, ...]) -> None:
    """Raise `InputError` unless each of `names` is an installed accelerate tracker."""
    for name in names:
        from accelerate.tracking import get_available_trackers

        if name not in (installed := [str(tracker) for tracker in get_available_trackers()]):
            raise InputError(
                f"training.trackers: {name!r} is not installed. Installed trackers: {installed}."
            )


def compute_training_losses(task: GuidanceTask, outputs: Tensor, labels: Tensor) -> Tensor:
    """Return the transfer losses, shaped (batch,). A label map is first averaged to the size of `outputs`."""
    if outputs.ndim == 4 and outputs.shape[2:] != labels.shape[2:]:
        labels = F.adaptive_avg_pool2d(labels, (outputs.shape[2], outputs.shape[3]))
    return compute_loss(task, "transfer", outputs, labels)


class Trainer:
    """Trains one expert module, on one noise range after another.

    Args:
        expert: The module to train, in place.
        teacher: Provides the task and the hardware.
        settings: The recipe's `training` section.
        checkpoint_directory: Holds one checkpoint per noise range.
    """

    def __init__(
        self, expert: Expert, teacher: Teacher, settings: Training, checkpoint_directory: Path
    ) -> None:
        self.expert, self.task, self.settings = expert, teacher.task, settings
        self.checkpoint_directory = checkpoint_directory
        self.hardware = hardware = teacher.hardware
        self.parameters = [parameter for parameter in expert.parameters() if parameter.requires_grad]
        self.distributed_expert: Any = hardware.group.prepare(expert) if hardware.group else expert
        self.tracking_accelerator: Any = None
        if settings.trackers:
            self.tracking_accelerator = create_accelerator(
                hardware.device, log_with=list(settings.trackers), project_dir="ppap-logs"
            )
            self.tracking_accelerator.init_trackers("ppap")

    def fit(self, batches: RangeBatches, progress_bar: tqdm, is_first_range: bool) -> None:
        """Train on one noise range, starting from its checkpoint or else from the current weights.

        Args:
            batches: The examples of the range.
            progress_bar: Advances by `training.steps`.
            is_first_range: Whether the module has not been trained on any other range.
        """
        settings, hardware = self.settings, self.hardware
        optimizer = AdamW(self.parameters, weight_decay=settings.weight_decay, foreach=True)
        scaler = torch.GradScaler(hardware.device.type, 1024.0, enabled=hardware.precision == "fp16")
        checkpoint_path = self.checkpoint_directory / f"{batches.range_index}.checkpoint"
        start_step = 0
        if checkpoint_path.exists():
            start_step = self._load_checkpoint(checkpoint_path, optimizer, scaler)
        else:
            initial_batch = batches.get_training_batch(0, size=min(4 * settings.batch_size, 256))
            self.expert.begin(initial_batch, first=is_first_range)
            self._broadcast_tensors(list(self.expert.owned().values()))
        progress_bar.update(start_step)

        self.expert.train()
        checkpoint_time, losses = time.monotonic(), []
        for step in range(start_step, settings.steps):
            optimizer.param_groups[0]["lr"] = settings.learning_rate * (1 - step / settings.steps)
            loss = self._accumulate_gradients(batches, step, scaler)
            if not scaler.is_enabled():  # an enabled scaler skips steps whose gradient overflows
                gradients = [parameter.grad for parameter in self.parameters if parameter.grad is not None]
                loss = loss.where(torch.nn.utils.get_total_norm(gradients).isfinite(), torch.nan)
            losses.append(loss)
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
            if (step + 1) % LOG_INTERVAL_STEPS == 0 or step + 1 == settings.steps:
                self._log_losses(torch.stack(losses).cpu(), batches.range_index, step, progress_bar)
                losses = []
                buffers = [tensor for tensor in self.expert.owned().values() if not tensor.requires_grad]
                self._broadcast_tensors(buffers)
                if time.monotonic() - checkpoint_time >= CHECKPOINT_INTERVAL_SECONDS and not hardware.rank:
                    self._save_checkpoint(checkpoint_path, step + 1, optimizer, scaler)
                    checkpoint_time = time.monotonic()
        self.expert.eval()

    def finish_trackers(self) -> None:
        """End the runs of `training.trackers`."""
        if self.tracking_accelerator and not self.hardware.rank:
            for tracker in self.tracking_accelerator.trackers:
                tracker.finish()

    def _accumulate_gradients(self, batches: RangeBatches, step: int, scaler: torch.GradScaler) -> Tensor:
        """Run the forward and backward passes of one optimizer step, and return its loss."""
        settings, hardware, model = self.settings, self.hardware, self.distributed_expert
        total_loss = torch.zeros((), device=hardware.device)
        for micro_step in range(settings.accumulate):
            batch = batches.get_training_batch(step, slice(micro_step, None, settings.accumulate))
            # Experts sample feature noise from the global generator. Reseeding it makes resuming exact.
            seed_parts = (settings.seed, batches.range_index, step, hardware.rank, micro_step)
            torch.default_generator.set_state(create_generator("train", *seed_parts).get_state())
            skips_sync = hardware.group and micro_step + 1 < settings.accumulate
            with hardware.group.no_sync(model) if skips_sync else nullcontext(), torch.enable_grad():
                losses = compute_training_losses(self.task, model(batch.sample), batch.labels)
                if not losses.requires_grad:
                    raise NumericalError(
                        f"{describe_task(self.task)} has a transfer loss with no gradient. If the backbone "
                        'is not differentiable, use kind="readout".'
                    )
                loss = losses.sum() * hardware.process_count / settings.batch_size
                scaler.scale(loss).backward()
            total_loss += loss.detach()
        return total_loss

    def _broadcast_tensors(self, tensors: list[Tensor]) -> None:
        """Copy rank 0's values to all processes, whose statistics come from different shards."""
        if self.hardware.group:
            from accelerate.utils import broadcast

            for tensor in tensors:
                tensor.copy_(broadcast(tensor.detach().clone()))

    def _log_losses(self, losses: Tensor, range_index: int, step: int, progress_bar: tqdm) -> None:
        """Report the losses of the steps up to `step`. Raises `NumericalError` if one is not finite."""
        if not losses.isfinite().all():
            failed_step = step + 1 - len(losses) + int(losses.isfinite().int().argmin())
            raise NumericalError(
                f"The transfer loss or gradient of expert {range_index} ({self.task.name}) is not finite "
                f'at step {failed_step + 1}. Lower training.learning_rate, or set precision="fp32".'
            )
        progress_bar.set_postfix(expert=range_index, loss=f"{losses.mean():.3g}", refresh=False)
        progress_bar.update(len(losses))
        if self.tracking_accelerator:
            global_step = range_index * self.settings.steps + step
            self.tracking_accelerator.log({f"expert {range_index}/loss": float(losses.mean())}, global_step)

    def _save_checkpoint(self, path: Path, step: int, optimizer: AdamW, scaler: torch.GradScaler) -> None:
        tensors = {f"expert/{name}": value for name, value in self.expert.get_state().items()}
        for index, state in optimizer.state_dict()["state"].items():
            tensors |= {f"adam/{index}/{name}": value for name, value in state.items()}
        tensors |= {f"scaler/{name}": torch.tensor(value) for name, value in scaler.state_dict().items()}
        storage.write_atomically(path, storage.serialize_tensors({**tensors, "step": torch.tensor(step)}))

    def _load_checkpoint(self, path: Path, optimizer: AdamW, scaler: torch.GradScaler) -> int:
        """Restore the expert, the optimizer and the scaler, and return the next step."""
        tensors = storage.load_tensors(path)
        self.expert.load_state(storage.select_by_prefix(tensors, "expert/"))
        states = (
            storage.select_by_prefix(tensors, f"adam/{index}/") for index in range(len(self.parameters))
        )
        optimizer_state = {index: state for index, state in enumerate(states) if state}
        optimizer.load_state_dict({**optimizer.state_dict(), "state": optimizer_state})
        scaler_state = storage.select_by_prefix(tensors, "scaler/")
        scaler.load_state_dict({name: value.item() for name, value in scaler_state.items()})
        return int(tensors["step"])
