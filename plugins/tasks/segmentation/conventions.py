"""The label values and colors of the public segmentation datasets."""

from collections.abc import Sequence
from typing import Literal

import torch
from torch import Tensor

IGNORED = -1
"""The class index of a pixel that neither the loss nor the metric counts."""
UNLISTED = -2
"""The class index of a pixel that may have any class except those in `Map(classes=...)`."""
Color = tuple[int, ...]
Convention = Literal["indices", "one_based", "voc", "ade20k", "cityscapes"]

CLASS_COUNTS = {"ade20k": 150, "cityscapes": 19}
FIRST_CLASS_NAMES = {"ade20k": ["wall", "building", "sky"], "cityscapes": ["road", "sidewalk", "building"]}

VOC_VOID_COLOR = (224, 224, 192)
CITYSCAPES_IDS = (7, 8, 11, 12, 13, 17, 19, 20, 21, 22, 23, 24, 25, 26, 27, 28, 31, 32, 33)
"""The labelId of each trainId. Other labelIds are ignored in evaluation."""
CITYSCAPES_COLORS = (
    "804080 f423e8 464646 66669c be9999 999999 faaa1e dcdc00 6b8e23 98fb98"
    "4682b4 dc143c ff0000 00008e 000046 003c64 005064 0000e6 770b20"
)
CITYSCAPES_IGNORED_COLORS = "000000 6f4a00 510051 faaaa0 e6968c b4a5b4 966464 96785a 00005a 00006e"
ADE20K_COLORS = (
    "787878 b47878 06e6e6 503232 04c803 787850 8c8c8c cc05ff e6e6e6 04fa07 e005ff ebff07 96053d 787846 08ff33"
    "ff0652 8fff8c ccff04 ff3307 cc4603 0066c8 3de6fa ff0633 0b66ff ff0747 ff09e0 0907e6 dcdcdc ff095c 7009ff"
    "08ffd6 07ffe0 ffb806 0aff47 ff290a 07ffff e0ff08 6608ff ff3d06 ffc207 ff7a08 00ff14 ff0829 ff0599 0633ff"
    "eb0cff a09614 00a3ff 8c8c8c fa0a0f 14ff00 1fff00 ff1f00 ffe000 99ff00 0000ff ff4700 00ebff 00adff 1f00ff"
    "0bc8c8 ff5200 00fff5 003dff 00ff70 00ff85 ff0000 ffa300 ff6600 c2ff00 008fff 33ff00 0052ff 00ff29 00ffad"
    "0a00ff adff00 00ff99 ff5c00 ff00ff ff00f5 ff0066 ffad00 ff0014 ffb8b8 001fff 00ff3d 0047ff ff00cc 00ffc2"
    "00ff52 000aff 0070ff 3300ff 00c2ff 007aff 00ffa3 ff9900 00ff0a ff7000 8fff00 5200ff a3ff00 ffeb00 08b8aa"
    "8500ff 00ff5c b800ff ff001f 00b8ff 00d6ff ff0070 5cff00 00e0ff 70e0ff 46b8a0 a300ff 9900ff 47ff00 ff00a3"
    "ffcc00 ff008f 00ffeb 85ff00 ff00eb f500ff ff007a fff500 0abed4 d6ff00 00ccff 1400ff ffff00 0099ff 0029ff"
    "00ffcc 2900ff 29ff00 ad00ff 00f5ff 4700ff 7a00ff 00ffb8 005cff b8ff00 0085ff ffd600 19c2c2 66ff00 5c00ff"
)
"""Road and skyscraper have the same color."""


def create_palette(class_count: int) -> Tensor:
    """Return PASCAL VOC's 8-bit colors, shaped (class_count, 3).

    Bit `3 * k + channel` of a class index is bit `7 - k` of that channel.
    """
    index, channel, bit = torch.meshgrid(
        torch.arange(class_count), torch.arange(3), torch.arange(8), indexing="ij"
    )
    index_bits = (index >> (3 * bit + channel)) & 1
    return (index_bits << (7 - bit)).sum(2)


def identify_dataset(class_names: Sequence[str]) -> str:
    """Return "ade20k" or "cityscapes" if `class_names` are those of that dataset, and "voc" otherwise."""
    first_names = [name.replace(";", ",").split(",")[0].strip().casefold() for name in class_names[:3]]
    for dataset, class_count in CLASS_COUNTS.items():
        if len(class_names) == class_count and first_names == FIRST_CLASS_NAMES[dataset]:
            return dataset
    return "voc"


def build_value_table(convention: str, class_count: int) -> dict[int, int]:
    """Return the class index, or `IGNORED`, of each pixel value under `convention`."""
    if convention in ("ade20k", "one_based"):
        return {0: IGNORED} | {index + 1: index for index in range(class_count)}
    if convention == "cityscapes":
        train_ids = {label_id: train_id for train_id, label_id in enumerate(CITYSCAPES_IDS)}
        return dict.fromkeys(range(34), IGNORED) | train_ids
    return {index: index for index in range(class_count)}


def build_color_table(convention: str, class_count: int) -> dict[Color, int]:
    """Return the class index, or `IGNORED`, of each color under `convention`."""
    if convention == "ade20k":
        colors, ignored_colors = _parse_colors(ADE20K_COLORS), _parse_colors("000000")
    elif convention == "cityscapes":
        colors, ignored_colors = _parse_colors(CITYSCAPES_COLORS), _parse_colors(CITYSCAPES_IGNORED_COLORS)
    else:
        colors = [tuple(color) for color in create_palette(class_count).tolist()]
        ignored_colors = [VOC_VOID_COLOR]
    return {color: colors.index(color) for color in colors} | dict.fromkeys(ignored_colors, IGNORED)


def _parse_colors(hex_digits: str) -> list[Color]:
    channels = bytes.fromhex(hex_digits)
    return [tuple(channels[start : start + 3]) for start in range(0, len(channels), 3)]
