"""A backbone plugin: `dinov2:facebook/dinov2-small` or `dinov2:DIRECTORY`."""

from torch import Tensor
from transformers import Dinov2Model

from ppap_framework import Backbone, Placement


class Dinov2(Backbone):
    size = 112
    half_precision = True

    def __init__(self, name: str) -> None:
        super().__init__()
        self.model = Dinov2Model.from_pretrained(name)
        self.multiple = self.model.config.patch_size

    def forward(self, rgb: Tensor) -> dict[str, Tensor]:
        """Return `out`, (batch, C), which is the default output, and `patches`, (batch, C, h, w)."""
        pixels = self.preprocess(rgb)
        tokens = self.model(pixels).last_hidden_state
        row_count = pixels.shape[2] // self.multiple
        patches = tokens[:, 1:].mT.unflatten(2, (row_count, -1))
        return {"out": tokens[:, 0], "patches": patches}

    def placement(self) -> Placement:
        return Placement([name for name in self.adaptable() if "attention" in name], rank=8)
