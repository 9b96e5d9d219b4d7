"""A task plugin: guide toward the low-resolution color layout of a photo or a sketch."""

import torch
from pydantic import BaseModel, Field
from torch import Tensor, nn

from ppap_framework import GuidanceTask


class Layout(GuidanceTask):
    name = "layout"
    metric = "correlation"

    class Options(BaseModel, extra="forbid"):
        cells: int = Field(4, ge=2, le=64)
        """The number of grid cells along each side of the image."""

    def default_backbone(self) -> nn.Module:
        return nn.AdaptiveAvgPool2d(self.options.cells)

    def transfer_loss(self, expert: Tensor, teacher: Tensor) -> Tensor:
        return (expert - teacher).square().mean((1, 2, 3))

    def guidance_loss(self, output: Tensor, target: Tensor) -> Tensor:
        return (output - target).square().mean((1, 2, 3))

    def agreement(self, output: Tensor, reference: Tensor) -> Tensor:
        output, reference = output.flatten(1), reference.flatten(1)
        centered_output = output - output.mean(1, keepdim=True)
        centered_reference = reference - reference.mean(1, keepdim=True)
        return torch.cosine_similarity(centered_output, centered_reference)

    def draw(self, output: Tensor) -> Tensor:
        return output.clamp(0, 1)
