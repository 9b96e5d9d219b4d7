"""The paper's adapter placements, selected by layer names."""

import re

from ppap_framework import Backbone, Placement

RESNET_PATTERN = r"(model\.)(backbone\.)?(conv1|layer\d\.\d+\.conv[12])"
"""The stem and each block's first two convolutions."""
ATTENTION_PATTERN = (
    r".*\.(attn\.(qkv|proj)|attention\.(attention\.)?(query|key|value|output\.dense|[qkvo]_proj))"
)


def get_standard_placement(backbone: Backbone) -> Placement:
    """Return rank 16 for a ResNet, rank 32 on attention layers, and otherwise rank 8 on every layer."""
    layers = backbone.adaptable()
    for pattern, rank in ((RESNET_PATTERN, 16), (ATTENTION_PATTERN, 32)):
        if len(matched := [name for name in layers if re.fullmatch(pattern, name)]) > 3:
            return Placement(matched, rank)
    return Placement(layers, 8)
