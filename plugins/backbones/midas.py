"""`midas:small` downloads MiDaS v2.1 small (Ranftl et al., 2020); `midas:FILE` reads midas_v21_small_256.pt.

The attribute names are those of the published checkpoint.
"""

from pathlib import Path

import timm
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ppap_framework import Backbone, Placement

from ..references import explain_download_errors
from . import checkpoints

CHECKPOINT_URL = "https://github.com/isl-org/MiDaS/releases/download/v2_1/midas_v21_small_256.pt"
STAGE_CHANNELS = {1: (32, 64), 2: (48, 128), 3: (136, 256), 4: (384, 512)}
"""For each stage, the encoder's channels and the decoder's."""


class ResidualUnit(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.conv1, self.conv2 = (nn.Conv2d(width, width, 3, padding=1) for _ in range(2))

    def forward(self, x: Tensor) -> Tensor:
        return x + self.conv2(self.conv1(x.relu()).relu())


class FusionBlock(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.resConfUnit1, self.resConfUnit2 = ResidualUnit(width), ResidualUnit(width)
        self.out_conv = nn.Conv2d(width, max(width // 2, 64), 1)

    def forward(self, skip: Tensor, deeper: Tensor | None) -> Tensor:
        x = self.resConfUnit2(skip if deeper is None else deeper + self.resConfUnit1(skip))
        return self.out_conv(F.interpolate(x, scale_factor=2, mode="bilinear", align_corners=True))


class MidasSmall(Backbone):
    """Predicts (batch, h, w) inverse depth, up to scale and shift."""

    size: int = 256
    multiple = 32

    def __init__(self, file: str | None = "small") -> None:
        """`file` is a checkpoint path, "small" to download the weights, or None for random weights."""
        super().__init__()
        encoder = timm.create_model("tf_efficientnet_lite3")
        # timm fuses the stem's activation into its norm; the identity keeps the checkpoint's numbering.
        stages = [
            [encoder.conv_stem, encoder.bn1, nn.Identity(), *encoder.blocks[:2]],
            encoder.blocks[2:3],
            encoder.blocks[3:5],
            encoder.blocks[5:],
        ]
        self.pretrained = nn.ModuleDict(
            {f"layer{stage}": nn.Sequential(*stages[stage - 1]) for stage in STAGE_CHANNELS}
        )
        self.scratch = nn.ModuleDict()
        for stage, (encoder_channels, width) in STAGE_CHANNELS.items():
            self.scratch[f"layer{stage}_rn"] = nn.Conv2d(encoder_channels, width, 3, padding=1, bias=False)
            self.scratch[f"refinenet{stage}"] = FusionBlock(width)
        self.scratch["output_conv"] = nn.Sequential(
            nn.Conv2d(64, 32, 3, padding=1),
            nn.Upsample(scale_factor=2, mode="bilinear"),
            nn.Conv2d(32, 32, 3, padding=1),
            nn.ReLU(),
            nn.Conv2d(32, 1, 1),
            nn.ReLU(),
        )
        if file == "small":
            with explain_download_errors("midas:small"):
                state = torch.hub.load_state_dict_from_url(
                    CHECKPOINT_URL, map_location="cpu", weights_only=True
                )
            self.load_state_dict(state)
        elif file is not None:
            path = Path(file).expanduser().resolve()
            checkpoints.load_weights(self, checkpoints.read_state_dict(path), path, "MiDaS v2.1 small")
            self.reference = f"midas:{path}"

    def resize_input(self, rgb: Tensor) -> Tensor:
        """Resize the longer side to `size`, bicubically and without antialiasing, as MiDaS does."""
        if not self.own_processing:
            return super().resize_input(rgb)
        scale = self.size / max(rgb.shape[2:])
        sides = [max(1, round(side * scale / self.multiple)) * self.multiple for side in rgb.shape[2:]]
        return F.interpolate(rgb, sides, mode="bicubic")

    def forward(self, rgb: Tensor) -> Tensor:
        x, skips, fused = self.preprocess(rgb), {}, None
        for stage in STAGE_CHANNELS:
            x = self.pretrained[f"layer{stage}"](x)
            skips[stage] = self.scratch[f"layer{stage}_rn"](x)
        for stage in reversed(STAGE_CHANNELS):
            fused = self.scratch[f"refinenet{stage}"](skips[stage], fused)
        return self.scratch["output_conv"](fused)[:, 0]

    def placement(self) -> Placement:
        """Follow the paper: the encoder's pointwise convolutions and every decoder convolution."""
        return Placement(
            [name for name in self.adaptable() if "conv_pw" in name or name.startswith("scratch")], 8
        )
