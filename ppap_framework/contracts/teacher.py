"""The teacher: a backbone combined with the task that interprets its output."""

from collections.abc import Sequence
from contextlib import nullcontext, suppress
from copy import copy
from os import PathLike, fspath
from typing import Any

import torch
from torch import Tensor, nn

from ..errors import InputError, ModelError, PPAPError, format_exception
from ..files import images
from ..files.images import Size
from ..hardware import Hardware, memoize_per_job
from .backbone import Backbone, describe_output, find_tensors, select_output
from .relative import RelativeTask
from .task import GuidanceTask, describe_task
from .task_state import record_task_state

MAX_ASPECT_DISTORTION = 4.0
"""The largest factor by which a model's internal resize may change the aspect ratio of its map."""
MAX_DETECTION_FIELDS = 7
"""A detection is four box coordinates and up to three more values."""
REPEAT_TOLERANCE = 1e-4
"""The relative L2 distance up to which two outputs for one image count as equal."""


class Teacher(nn.Module):
    """Maps RGB in [0, 1] to the task's float32 output: a vector, or a map with the image's aspect ratio.

    Args:
        task: The task. Its `prepare` is called here.
        backbone: The frozen model.
        image_size: The (height, width) of generated images.
        map_size: The longest side of an output map.
        hardware: The device and precision of inference.
        part: The key or index to read, if the backbone returns several tensors.
    """

    def __init__(
        self,
        task: GuidanceTask,
        backbone: Backbone,
        image_size: Size,
        map_size: int,
        hardware: Hardware,
        part: str | int | None = None,
    ) -> None:
        super().__init__()
        self.task, self.backbone, self.hardware = task, backbone, hardware
        self.image_size, self.map_size = image_size, map_size
        self.offset = torch.zeros(())
        backbone.probe_size, backbone.part = image_size, part
        try:
            with record_task_state(task) as self.task_state:
                self.probe_outputs = self._compute_example(_create_probe(image_size).to(hardware.device))
        except PPAPError:
            raise
        except Exception as error:
            raise ModelError(
                f"{describe_task(task)} cannot use its backbone on {image_size[1]} x {image_size[0]} RGB "
                f"images ({format_exception(error)})."
            ) from error
        self.example = self.probe_outputs.float()

    @property
    def is_loaded(self) -> bool:
        """Whether the backbone is in memory. The teacher of saved experts loads it on first use."""
        return True

    @property
    def is_available(self) -> bool:
        """Whether the backbone is loaded, or has a reference to load it from."""
        return True

    @property
    def reference(self) -> str | None:
        """The `backbone=` string that loads the backbone, if any. Reading it loads nothing."""
        return self.backbone.reference

    def load_backbone(self) -> None:
        """Load the backbone unless it is loaded. Raise `ModelError` if it is missing."""
        return

    def _compute_example(self, probe: Tensor) -> Tensor:
        """Offer a task that overrides `read` the whole output first, and one member if that fails."""
        raw = self.backbone(probe)
        overrides_read = type(self.task).read is not GuidanceTask.read
        self.reads_whole_output = self.backbone.part is None and overrides_read
        if not self.reads_whole_output or isinstance(raw, Tensor):
            return self._prepare_task(raw, probe)
        try:
            return self._prepare_task(raw, probe)
        except InputError:
            raise
        except Exception as output_error:
            self.reads_whole_output = False
            try:
                return self._prepare_task(raw, probe)
            except Exception as member_error:
                if not isinstance(member_error, PPAPError):
                    detail = f"Nor can it read a part ({format_exception(member_error)})."
                elif isinstance(output_error, PPAPError):
                    raise
                else:
                    detail = str(member_error)
                raise ModelError(
                    f"{describe_task(self.task)} cannot read its backbone's whole output "
                    f"({format_exception(output_error)}). {detail}"
                ) from output_error

    def _prepare_task(self, raw: Any, probe: Tensor) -> Tensor:
        """Call the task's `prepare`, then validate and return its output for `probe`."""
        selected = self._select_output(raw)
        try:
            self.task.prepare(self.backbone, selected)
        except ModelError as error:
            advice = "" if isinstance(raw, Tensor) else " Select one with output=."
            raise ModelError(f"{error} The backbone returns {describe_output(raw)}.{advice}") from error
        # One image shows whether `raw` is still valid: `prepare` may have modified the backbone.
        is_reproduced = self._is_reproduced(raw, probe)
        if not is_reproduced:
            raw = self.backbone(probe)
        output = self._read_output(raw)
        if len(output) != len(probe):
            raise ModelError(
                f"The backbone returns {describe_output(raw)} for {len(probe)} images, not one output each."
            )
        if output.ndim == 4 and not self.backbone.aligned:
            self._check_map_shape(output, raw, probe)
            self.backbone.aligned = True
            if not is_reproduced:
                output = self._read_output(self.backbone(probe))
        if not is_reproduced and _differs(self._read_output(self.backbone(probe)), output):
            raise ModelError(
                "The backbone is random in eval mode: it returns different outputs for the same images, so "
                "labels and scores would not be reproducible. Disable its dropout, masking or sampling."
            )
        return self._resize_map(output, self.image_size)

    def _is_reproduced(self, raw: Any, probe: Tensor) -> bool:
        """Run the first image again, without a crop if the output is a map, and compare it with `raw`."""
        was_aligned = self.backbone.aligned
        with suppress(Exception):  # `raw` may predate a change to the backbone. The caller reads it again.
            self.backbone.aligned = was_aligned or self._read_output(raw).ndim == 4
        try:
            return _matches_first_image(self.backbone(probe[:1]), raw)
        finally:
            self.backbone.aligned = was_aligned

    def _check_map_shape(self, output: Tensor, raw: Any, probe: Tensor) -> None:
        """Reject rows of boxes or tokens, whose last two axes are not spatial."""
        height, width = output.shape[2:]
        input_sizes: list[Sequence[int]] = [self.image_size, (1, 1)]
        if self.backbone.size:
            input_sizes.append(self.backbone.preprocess(probe).shape[-2:])
        aspects = [input_height / input_width for input_height, input_width in input_sizes]
        if any(abs(height - width * aspect) <= max(1, aspect) + 0.06 * width * aspect for aspect in aspects):
            return
        distortion = min(max(height / width / aspect, aspect * width / height) for aspect in aspects)
        is_sequence = bool(self.backbone.size) and getattr(self._select_output(raw), "ndim", None) == 3
        if is_sequence or distortion > MAX_ASPECT_DISTORTION or min(height, width) <= MAX_DETECTION_FIELDS:
            raise ModelError(
                f"{describe_task(self.task)} would read {height} rows of {width} values as a map of the "
                f"image, but the shape is not spatial. The backbone returns {describe_output(raw)}. Select "
                "another tensor with output=, another backbone, or a task whose `read` returns a vector."
            )

    @property
    def offset(self) -> Tensor:
        """The result of the task's `calibrate` (an offset, or a relative task's statistics), or scalar 0."""
        return self._offset

    @offset.setter
    def offset(self, value: Tensor) -> None:
        self._offset = value.cpu()
        if isinstance(self.task, RelativeTask):
            self.task.statistics = self._offset if value.ndim or value.any() else None

    @property
    def map_shape(self) -> Size:
        """The (height, width) of an output map."""
        return images.limit_longest_side(self.image_size, self.map_size)

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of one image's output: (C,) or (C, h, w)."""
        return (self.example.shape[1], *(self.map_shape if self.example.ndim == 4 else ()))

    def with_image_size(self, image_size: Size) -> "Teacher":
        """Return a shallow copy that computes targets for images of this (height, width)."""
        teacher = copy(self)
        teacher.image_size = image_size
        return teacher

    def forward(self, rgb: Tensor, size: Size | None = None) -> Tensor:
        """Compute calibrated outputs.

        Args:
            rgb: (batch, 3, H, W) images in [0, 1].
            size: The (height, width) of the original images, if `rgb` is downsampled.

        Returns:
            (batch, C) or (batch, C, h, w), on the device of `rgb`.
        """
        return self.calibrated(self.raw(rgb, size)).to(rgb.device)

    def raw(self, rgb: Tensor, size: Size | None = None) -> Tensor:
        """Compute outputs without calibration. The arguments and shapes are those of `forward`."""
        with self.hardware.autocast() if self.backbone.half_precision else nullcontext():
            raw = self.backbone(rgb)
        return self._resize_map(self._read_output(raw), size or (rgb.shape[2], rgb.shape[3]))

    def calibrated(self, raw: Tensor) -> Tensor:
        """Apply `offset` to a batch of uncalibrated outputs."""
        task = self.task
        if not isinstance(task, RelativeTask):
            return raw + self.offset.to(raw)
        return (raw if task.statistics is None else task.standardise(raw, task.statistics)).float()

    def _cast_to_float(self, values: Tensor) -> Tensor:
        keeps_float64 = values.dtype == torch.float64 and isinstance(self.task, RelativeTask)
        return values if keeps_float64 else values.float()

    def _select_output(self, raw: Any) -> Any:
        selected = raw if self.reads_whole_output else select_output(raw, self.backbone.part)
        is_pooled = isinstance(selected, Tensor) and selected.shape[2:] == (1, 1)
        return selected.flatten(1) if is_pooled else selected

    def _read_output(self, raw: Any) -> Tensor:
        selected = self._select_output(raw)
        output = self.task.read(self._cast_to_float(selected) if isinstance(selected, Tensor) else selected)
        if not isinstance(output, Tensor) or not 1 <= output.ndim <= 4:
            raise ModelError(
                f"{describe_task(self.task)} needs one tensor from its backbone, but got "
                f"{describe_output(output)}. Select one with output=, or define `read` on the task."
            )
        has_channel_axis = output.ndim in (2, 4)
        return self._cast_to_float(output if has_channel_axis else output[:, None])

    def _resize_map(self, output: Tensor, size: Size) -> Tensor:
        if output.ndim != 4:
            return output
        return images.resize_batch(output, images.limit_longest_side(size, self.map_size))

    @torch.no_grad()
    def label(self, rgb: Tensor, batch_size: int = 16) -> Tensor:
        """Compute calibrated outputs in batches, without gradients.

        Args:
            rgb: (N, 3, H, W) images in [0, 1], on any device.
            batch_size: The number of images in each forward pass.

        Returns:
            (N, C) or (N, C, h, w), on the CPU.
        """
        batches = rgb.detach().split(batch_size)
        return torch.cat([self(batch.to(self.hardware.device)).cpu() for batch in batches])

    def predict_resized(self, rgb: Tensor) -> Tensor:
        """Resize (N, 3, H, W) images to `image_size`, which undoes any upsampler, and call `label`."""
        return self.label(images.resize_batch(rgb, self.image_size))

    @torch.no_grad()
    def look(self, source: Any) -> Tensor:
        """Compute the calibrated output for one image, center-cropped and resized to `image_size`.

        Args:
            source: A path, PIL image, array or tensor. A path is evaluated once per job.

        Returns:
            (C,) or (C, h, w), on the CPU.
        """

        def compute_output() -> Tensor:
            return self.raw(images.photo(source, self.image_size)[None].to(self.hardware.device)).cpu()

        if not isinstance(source, str | PathLike):
            return self.calibrated(compute_output())[0]
        teacher_key = (self.backbone, self.backbone.part, id(self.task), self.image_size, self.map_size)
        # Storing the task keeps it alive, so that its id is not reused.
        raw, _ = memoize_per_job((*teacher_key, fspath(source)), lambda: (compute_output(), self.task))
        return self.calibrated(raw.clone())[0]


def _create_probe(size: Size) -> Tensor:
    """Return (2, 3, *size) images: noise, and color patches. Manifests store the outputs on them."""
    generator = torch.Generator().manual_seed(0)
    noise = torch.rand(1, 3, *size, generator=generator)
    patches = images.resize_batch(torch.rand(1, 3, 4, 4, generator=generator), size)
    return torch.cat([noise, patches * torch.linspace(0.2, 1, size[1])])


def _differs(actual: Tensor, expected: Tensor) -> bool:
    if actual.shape != expected.shape:
        return True
    actual, expected = actual.cpu().double(), expected.cpu().double()
    error = (actual - expected).nan_to_num(0).norm()
    return bool(error > REPEAT_TOLERANCE * expected.nan_to_num(0, 0, 0).norm())


def _matches_first_image(single_output: Any, batch_output: Any) -> bool:
    """Whether every tensor of a one-image output equals the first row of a batch's output."""
    single, batch = find_tensors([single_output]), find_tensors([batch_output])
    if not batch or single.keys() != batch.keys():
        return False
    return not any(_differs(single[key], torch.atleast_1d(batch[key])[:1]) for key in batch)
