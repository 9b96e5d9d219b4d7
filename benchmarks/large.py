"""The default cache and a readout's graph for large priors, computed from real shapes with no weights.

    python benchmarks/large.py

`graph_gb` is what a guided step keeps for one image's backward pass, in half precision with fused attention.
"""

import json
import math
from functools import partial
from typing import Any
from unittest.mock import patch

import diffusers
import torch

from ppap_framework import Level, Prior, config
from ppap_framework.diagnostics.random_weight_pipelines import SD15, SDXL
from ppap_framework.pipelines.token_layout import Layout
from ppap_framework.priors import activations
from ppap_framework.sampling.timestep_spacing import PIPELINE_STEPS
from ppap_framework.training.recorder import FeatureStoragePlan

IMAGE_COUNT = 1024
LABEL_CHANNELS = 150
"""The class count of ADE20K, the largest among common teachers."""


def build_sd15() -> tuple[Any, Layout, dict[str, Any]]:
    inputs = {"sample": torch.empty(1, 4, 64, 64), "encoder_hidden_states": torch.empty(1, 77, 768)}
    return diffusers.UNet2DConditionModel(**SD15.denoiser_config), Layout((4, 64, 64)), inputs


def build_sdxl() -> tuple[Any, Layout, dict[str, Any]]:
    inputs = {"sample": torch.empty(1, 4, 128, 128), "encoder_hidden_states": torch.empty(1, 77, 2048)}
    added = {"added_cond_kwargs": {"text_embeds": torch.empty(1, 1280), "time_ids": torch.empty(1, 6)}}
    return diffusers.UNet2DConditionModel(**SDXL.denoiser_config), Layout((4, 128, 128)), inputs | added


def build_sd3() -> tuple[Any, Layout, dict[str, Any]]:
    network = diffusers.SD3Transformer2DModel(
        num_layers=24, num_attention_heads=24, caption_projection_dim=1536
    )
    inputs = {
        "hidden_states": torch.empty(1, 16, 128, 128),
        "encoder_hidden_states": torch.empty(1, 333, 4096),
    }
    return network.to("meta"), Layout((16, 128, 128)), {**inputs, "pooled_projections": torch.empty(1, 2048)}


def build_flux() -> tuple[Any, Layout, dict[str, Any]]:
    inputs = {"hidden_states": torch.empty(1, 4096, 64), "encoder_hidden_states": torch.empty(1, 512, 4096)}
    inputs |= {
        "img_ids": torch.empty(4096, 3),
        "txt_ids": torch.empty(512, 3),
        "pooled_projections": torch.empty(1, 768),
    }
    return diffusers.FluxTransformer2DModel(), Layout((16, 128, 128), 2), inputs


class FusedAttention(torch.autograd.Function):
    """Saves the tensors that fused attention saves. The meta device would save the attention matrix."""

    @staticmethod
    def forward(context: Any, query: Any, key: Any, value: Any) -> Any:
        context.save_for_backward(query, key, value, output := torch.empty_like(query))
        return output


def compute_memory_requirements(build: Any) -> dict[str, Any]:
    network, layout, inputs = build()
    network.eval().requires_grad_(False)
    next(iter(inputs.values())).requires_grad_()
    run = partial(network, timestep=torch.ones(1), **inputs)
    to_map = partial(Prior.feature_map, None, x=torch.empty(1, *layout.shape))
    with torch.no_grad():
        taps = activations.find_taps(network, run, to_map, layout.shape[1:])
    weights = {weight.untyped_storage() for weight in network.parameters()}
    saved_storages: set[Any] = set()
    with (
        activations.capture_activations(
            network, activations.ForwardRequirements(taps, gradient=True), to_map
        ) as features,
        torch.autograd.graph.saved_tensors_hooks(
            lambda saved: saved_storages.add(saved.untyped_storage()), id
        ),
    ):
        run()
    data = config.resolve_recipe("general", None, {}).data
    shapes = [layout.shape, features[taps[0]].shape[1:]]
    plan = FeatureStoragePlan.within_budget(
        [Level(step / 2 - 5) for step in range(PIPELINE_STEPS["data"])],
        shapes,
        data.feature_size,
        data.feature_mb,
    )
    bytes_per_sample = (
        plan.bytes_per_image + 2 * math.prod(layout.shape) + 4 * LABEL_CHANNELS * data.map_size**2
    )
    return {
        "prior": build.__name__.removeprefix("build_"),
        "tap": taps[0],
        "steps": len(plan.steps),
        "side": plan.side,
        "cache_gb": round(IMAGE_COUNT * bytes_per_sample / 1e9, 1),
        "denoiser_gb": round(2 * network.num_parameters() / 1e9, 1),
        "graph_gb": round(sum(storage.nbytes() for storage in saved_storages - weights) / 2e9, 1),
    }


if __name__ == "__main__":
    fused = patch(
        "torch.nn.functional.scaled_dot_product_attention",
        lambda query, key, value, *_, **__: FusedAttention.apply(query, key, value),
    )
    with torch.device("meta"), fused:
        for family in (build_sd15, build_sdxl, build_sd3, build_flux):
            print(json.dumps(compute_memory_requirements(family)))
