"""Preprocessing with the model library's own processor.

Labels use the processor on 8-bit PIL images. Gradients use the same processor on float tensors, after a check
that both paths give the same result.
"""

from abc import abstractmethod
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from ppap_framework import Backbone, ModelError
from ppap_framework.errors import format_exception
from ppap_framework.files.images import Size, quantize_to_uint8, to_pil

Images = list[Image.Image] | Tensor
"""PIL images, or (batch, 3, H, W) floats in [0, 1]."""
MAX_TENSOR_ERROR = 0.01
"""The limit on the mean difference between the two paths, relative to the range. Rounding causes 0.002."""
MAX_DETECTOR_UPSCALE, MIN_DETECTOR_SIZE = 5, 160
"""A detector's recall drops at a larger upscaling factor, or at a shorter side length."""


class ProcessedBackbone(Backbone):
    """A backbone whose `preprocess` delegates to a library's processor."""

    own_size: int | None = None
    """The `size` in the library's settings."""

    def __init__(self) -> None:
        super().__init__()
        self.validated_inputs: set[Any] = set()

    @abstractmethod
    def run_processor(self, images: Images) -> Tensor:
        """Run the library's processor, with `scale_length` applied to its size settings.

        Args:
            images: PIL images, or a (batch, 3, H, W) tensor in [0, 1].

        Returns:
            The (batch, 3, h, w) model input.
        """

    def scale_length(self, length: int) -> int:
        """Scale a length in the library's settings by `size / own_size`."""
        if not self.size or not self.own_size or self.size == self.own_size:
            return length
        side = max(1, round(self.size / self.multiple)) * self.multiple
        return round(length * side / self.own_size)

    def preprocess(self, rgb: Tensor) -> Tensor:
        if not self.own_processing:
            return super().preprocess(rgb)
        if not (rgb.requires_grad or self.continuous):
            return self.run_processor([to_pil(image) for image in rgb]).to(rgb.device, torch.float32)
        self._validate_tensor_path((rgb.shape[2], rgb.shape[3]))
        # MPS lacks the gradient of antialiased resizing.
        return self.run_processor(rgb.float().cpu() if rgb.is_mps else rgb.float()).to(rgb.device)

    def _validate_tensor_path(self, size: Size) -> None:
        """Raise if the processor's result differs on float tensors, or is not differentiable."""
        if (key := (size, self.size, self.aligned)) in self.validated_inputs:
            return
        with torch.inference_mode(False), torch.enable_grad():
            coarse = torch.rand(1, 3, 7, 7, generator=torch.Generator().manual_seed(0))
            probe = quantize_to_uint8(F.interpolate(0.1 + 0.8 * coarse, size, mode="bilinear")) / 255
            expected = self.run_processor([to_pil(probe[0])]).float()
            try:
                actual = self.run_processor(probe.requires_grad_())
            except Exception as error:
                raise _create_processor_error(f"fails on tensors ({format_exception(error)})") from error
        if not actual.requires_grad:
            raise _create_processor_error("passes no gradient")
        tolerance = MAX_TENSOR_ERROR * (expected.max() - expected.min())
        if actual.shape != expected.shape or not (actual - expected).abs().mean() <= tolerance:
            raise _create_processor_error("gives another result on tensors than on images")
        self.validated_inputs.add(key)


def compute_detector_size(own_size: int, image_size: Size) -> int:
    """Return a detector's default input side length for images of `image_size`."""
    return min(own_size, max(MIN_DETECTOR_SIZE, MAX_DETECTOR_UPSCALE * min(image_size)))


def _create_processor_error(problem: str) -> ModelError:
    return ModelError(
        f'The backbone\'s image processor {problem}, so only kind="readout" can use it. For other kinds, '
        "write its preprocessing in a ppap.Backbone."
    )


def apply_transform(transform: Callable[[Any], Tensor], images: Images) -> Tensor:
    """Apply a torchvision transform to a batch tensor, or to each PIL image."""
    if isinstance(images, Tensor):
        return transform(images)
    return torch.stack([transform(image) for image in images])
