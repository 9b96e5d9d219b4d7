"""Conversion of ADM and GLIDE checkpoints to diffusers UNets. Tensor shapes determine the architecture."""

import re
from collections.abc import Mapping
from itertools import product
from pathlib import Path
from typing import Any

import torch
from diffusers import UNet2DConditionModel, UNet2DModel
from einops import rearrange
from torch import Tensor

from ppap_framework import ModelError

HEAD_DIM = 64
BLOCK_LAYER_NAMES = {
    "in_layers.0": ["norm1"],
    "in_layers.2": ["conv1"],
    "emb_layers.1": ["time_emb_proj"],
    "out_layers.0": ["norm2"],
    "out_layers.3": ["conv2"],
    "skip_connection": ["conv_shortcut"],
    "proj_out": ["to_out.0"],
    "norm": ["group_norm"],
    "qkv": ["to_q", "to_k", "to_v"],
    "encoder_kv": ["add_k_proj", "add_v_proj"],
}
TOP_LEVEL_LAYER_NAMES = {
    "time_embed.0": "time_embedding.linear_1",
    "time_embed.2": "time_embedding.linear_2",
    "input_blocks.0.0": "conv_in",
    "out.0": "conv_norm_out",
    "out.2": "conv_out",
}


def load_checkpoint(file: str) -> dict[str, Tensor]:
    """Load an unconditional ADM or GLIDE state dict in float32, without unpickling code."""
    state_dict = torch.load(Path(file).expanduser(), map_location="cpu", weights_only=True)
    if (
        "input_blocks.0.0.weight" not in state_dict
        or "label_emb.weight" in state_dict
        or "out.2.weight" not in state_dict
    ):
        raise ModelError(f"{file} is not an unconditional ADM checkpoint or a GLIDE checkpoint.")
    return {name: value.float() for name, value in state_dict.items()}


def _infer_architecture(
    state_dict: Mapping[str, Tensor],
) -> tuple[dict[str, str], list[int], list[bool], int]:
    """Return the blocks' diffusers names, each level's width and attention flag, and `layers_per_block`."""
    block_count = 1 + max(int(name.split(".")[1]) for name in state_dict if name.startswith("output_blocks"))
    # The last output block of a level has a second residual layer, which upsamples.
    blocks_per_level = 1 + min(
        index
        for index, layer_index in product(range(block_count), (1, 2))
        if f"output_blocks.{index}.{layer_index}.in_layers.0.weight" in state_dict
    )
    level_starts = range(1, block_count, blocks_per_level)
    widths = [len(state_dict[f"input_blocks.{index}.0.out_layers.3.bias"]) for index in level_starts]
    has_attention = [f"input_blocks.{index}.1.qkv.weight" in state_dict for index in level_starts]
    names = {"middle_block.0": "resnets.0", "middle_block.1": "attentions.0", "middle_block.2": "resnets.1"}
    names = {old: f"mid_block.{new}" for old, new in names.items()}
    for index in range(block_count):
        level, layer_index = divmod(index, blocks_per_level)
        down, up = f"down_blocks.{level}", f"up_blocks.{level}"
        down_layer = "downsamplers.0" if layer_index == blocks_per_level - 1 else f"resnets.{layer_index}"
        names[f"input_blocks.{index + 1}.0"] = f"{down}.{down_layer}"
        names[f"input_blocks.{index + 1}.1"] = f"{down}.attentions.{layer_index}"
        names[f"output_blocks.{index}.0"] = f"{up}.resnets.{layer_index}"
        names[f"output_blocks.{index}.1"] = f"{up}.attentions.{layer_index}"
        names[f"output_blocks.{index}.{1 + has_attention[-1 - level]}"] = f"{up}.upsamplers.0"
    return names, widths, has_attention, blocks_per_level - 1


def _convert_state_dict(
    state_dict: Mapping[str, Tensor], block_names: Mapping[str, str]
) -> dict[str, Tensor]:
    converted = {}
    for name, tensor in state_dict.items():
        layer, _, parameter = name.rpartition(".")
        if layer in TOP_LEVEL_LAYER_NAMES:
            converted[f"{TOP_LEVEL_LAYER_NAMES[layer]}.{parameter}"] = tensor
        elif match := re.fullmatch(r"(middle_block\.\d|\w+put_blocks\.\d+\.\d)\.(.+)", layer):
            block, new_layers = block_names[match[1]], BLOCK_LAYER_NAMES[match[2]]
            tensor = (
                tensor[..., 0] if tensor.ndim == 3 else tensor
            )  # A 1D convolution becomes a linear layer.
            chunks = tensor[None]
            if len(new_layers) > 1:  # Queries, keys and values are interleaved by head.
                chunks = rearrange(tensor, "(h p d) ... -> p (h d) ...", p=len(new_layers), d=HEAD_DIM)
            for new_layer, chunk in zip(new_layers, chunks, strict=True):
                converted[f"{block}.{new_layer}.{parameter}"] = chunk
    return converted


def convert_unet(state_dict: Mapping[str, Tensor]) -> Any:
    """Build a diffusers UNet from an OpenAI checkpoint.

    Args:
        state_dict: The result of `load_checkpoint`.

    Returns:
        A `UNet2DModel` for ADM or a `UNet2DConditionModel` for GLIDE, in eval mode.
    """
    block_names, widths, has_attention, layers_per_block = _infer_architecture(state_dict)
    cross_attention_weight = state_dict.get("middle_block.1.encoder_kv.weight")
    attention_type = "Attn" if cross_attention_weight is None else "SimpleCrossAttn"
    config = {
        # The deepest level of the published models has a resolution of 8 x 8.
        "sample_size": 8 << (len(widths) - 1),
        "in_channels": state_dict["input_blocks.0.0.weight"].shape[1],
        "out_channels": len(state_dict["out.2.bias"]),
        "block_out_channels": widths,
        "layers_per_block": layers_per_block,
        "down_block_types": [
            f"{attention_type}DownBlock2D" if uses_attention else "ResnetDownsampleBlock2D"
            for uses_attention in has_attention
        ],
        "up_block_types": [
            f"{attention_type}UpBlock2D" if uses_attention else "ResnetUpsampleBlock2D"
            for uses_attention in has_attention[::-1]
        ],
        "attention_head_dim": HEAD_DIM,
        "resnet_time_scale_shift": "scale_shift",
    }
    with torch.device("meta"):
        if cross_attention_weight is None:
            unet = UNet2DModel(
                **config, attn_norm_num_groups=32, downsample_type="resnet", upsample_type="resnet"
            )
        else:
            mid_block_type = "UNetMidBlock2DSimpleCrossAttn"
            unet = UNet2DConditionModel(
                **config,
                mid_block_type=mid_block_type,
                cross_attention_dim=cross_attention_weight.shape[1],
                class_embed_type="identity",
            )
    unet.load_state_dict(_convert_state_dict(state_dict, block_names), assign=True)
    return unet.eval()
