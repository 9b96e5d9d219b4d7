"""`timm:NAME`, `timm:hf-hub:ID` or `timm:DIRECTORY`: any timm classifier."""

from pathlib import Path
from typing import Any

import timm
import torch.nn.functional as F
from einops import rearrange
from timm.data import ImageNetInfo, create_transform, infer_imagenet_subset, resolve_model_data_config
from torch import Tensor

from ppap_framework import Backbone, ModelError, Placement

from ..references import explain_load_errors
from .placement import get_standard_placement
from .processing import Images, ProcessedBackbone, apply_transform

DIRECTORY_ADVICE = "A timm directory holds config.json and matching weights, as push_to_hf_hub saves them."


class TimmBackbone(ProcessedBackbone):
    """Returns class logits, or activation maps or embeddings if the task requests them."""

    half_precision = True

    def __init__(self, name: str) -> None:
        super().__init__()
        with explain_load_errors("timm", name, DIRECTORY_ADVICE):
            if ((directory := Path(name).expanduser()) / "config.json").is_file():
                self.reference, name = f"timm:{directory.resolve()}", f"local-dir:{directory}"
            self.model = timm.create_model(name, pretrained=True)
        config = self.model.pretrained_cfg
        if self.model.num_classes not in (0, config["num_classes"]):
            raise ModelError(
                f"The weights of {name} have {config['num_classes']} classes and its model has "
                f"{self.model.num_classes}, so its head would be random. Correct num_classes in config.json."
            )
        self.settings = resolve_model_data_config(self.model)
        self.mean, self.std, self.size = config["mean"], config["std"], config["input_size"][-1]
        self.square = bool(config.get("fixed_input_size"))
        self.resizable, self.multiple = not self.square, 1 if self.square else 8
        subset = infer_imagenet_subset(self.model)
        self.labels = config.get("label_names") or (
            ImageNetInfo(subset).label_descriptions(True) if subset else None
        )
        self.own_size, self.is_dense, self.returns_embedding = self.size, False, False

    def identity(self) -> Any:
        return self.settings

    def run_processor(self, images: Images) -> Tensor:
        sides = [self.scale_length(side) for side in self.settings["input_size"][1:]]
        return apply_transform(create_transform(**self.settings | {"input_size": (3, *sides)}), images)

    def preprocess(self, rgb: Tensor) -> Tensor:
        """Bypass timm's transform for maps, because it always crops."""
        return Backbone.preprocess(self, rgb) if self.is_dense or self.aligned else super().preprocess(rgb)

    def make_dense(self) -> None:
        """Return class activation maps (Zhou et al., 2016): the classifier's head at every position."""
        if self.square or getattr(self.model, "output_fmt", "NCHW") != "NCHW":
            raise ModelError("Only a convolutional timm classifier can be read as a segmenter.")
        self.is_dense = True

    def make_embedding(self) -> None:
        """Return the input of the classifier's last layer."""
        self.returns_embedding = True

    def forward(self, rgb: Tensor) -> Tensor:
        pixels = self.preprocess(rgb)
        if not (self.returns_embedding or self.is_dense):
            return self.model(pixels)
        features = self.model.forward_features(pixels)
        if self.returns_embedding:
            return self.model.forward_head(features, pre_logits=True)
        # The head was trained on pooled features and is noisy at single positions. This blur keeps the mean.
        features = F.avg_pool2d(F.pad(features, (1, 1, 1, 1), "replicate"), 3, 1)
        logits = self.model.forward_head(rearrange(features, "b c h w -> (b h w) c 1 1"))
        return rearrange(logits, "(b h w) k -> b k h w", h=features.shape[2], w=features.shape[3])

    def placement(self) -> Placement:
        return get_standard_placement(self)
