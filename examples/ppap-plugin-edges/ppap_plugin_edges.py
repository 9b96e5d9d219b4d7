"""A task plugin: guide toward the edges of a photo."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ppap_framework import GuidanceTask


class SobelNet(nn.Module):
    """Maps (batch, 3, H, W) RGB in [0, 1] to its gradient magnitude, (batch, 1, H, W)."""

    def forward(self, rgb: Tensor) -> Tensor:
        kernel = rgb.new_tensor([[-1, 0, 1], [-2, 0, 2], [-1, 0, 1]]) / 4
        gray = F.pad(rgb.mean(1, keepdim=True), (1, 1, 1, 1), "replicate")
        gradients = F.conv2d(gray, torch.stack([kernel, kernel.T])[:, None])
        magnitude = (gradients.square().sum(1, keepdim=True) + 1e-6).sqrt()
        return F.avg_pool2d(magnitude, 5, 1, 2, count_include_pad=False)  # tolerates small offsets


class Edges(GuidanceTask):
    name = "edges"

    def default_backbone(self) -> nn.Module:
        return SobelNet()

    def transfer_loss(self, expert: Tensor, teacher: Tensor) -> Tensor:
        return (expert - teacher).abs().mean((1, 2, 3))

    def guidance_loss(self, output: Tensor, target: Tensor) -> Tensor:
        return (output - target).abs().mean((1, 2, 3))
