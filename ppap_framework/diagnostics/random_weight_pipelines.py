"""Pipelines and a teacher with the published architectures and random weights, for timing."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import diffusers
import torch
from torch import Tensor, nn

from ..contracts.backbone import Backbone
from ..pipelines.pipeline import Pipeline

VAE_CONFIG = {
    "block_out_channels": (128, 256, 512, 512),
    "down_block_types": ["DownEncoderBlock2D"] * 4,
    "up_block_types": ["UpDecoderBlock2D"] * 4,
    "layers_per_block": 2,
    "force_upcast": False,
}
SCHEDULER_CONFIG = {
    "beta_start": 0.00085,
    "beta_end": 0.012,
    "beta_schedule": "scaled_linear",
    "steps_offset": 1,
}


class RandomWeightPipeline(Pipeline):
    def networks(self) -> list[nn.Module]:
        """Exclude the denoiser from the cache key, since hashing it takes up to half a minute."""
        return [self.pipeline.vae]


@dataclass(frozen=True)
class PipelineSpec:
    """The architecture and the inputs of a published pipeline."""

    name: str
    create_pipeline: Callable[[Any, Any], Any]
    """Creates a pipeline without text encoders from a denoiser and a VAE."""
    denoiser_class: str
    denoiser_config: Mapping[str, Any]
    vae_config: Mapping[str, Any]
    embedding_shapes: Mapping[str, tuple[int, ...]]
    """The shapes of the prompt embeddings, by argument name."""
    image_size: int
    memory_gb: float
    """The device memory required in half precision."""

    def create_networks(self, device: torch.device, dtype: torch.dtype) -> tuple[Any, Any]:
        """Create the denoiser and the VAE directly in `dtype`, since few devices fit Flux in float32."""
        previous_dtype = torch.get_default_dtype()
        try:
            torch.set_default_dtype(dtype)
            with device:
                denoiser = getattr(diffusers, self.denoiser_class)(**self.denoiser_config)
                return denoiser.eval(), diffusers.AutoencoderKL(**self.vae_config).eval()
        finally:
            torch.set_default_dtype(previous_dtype)

    def build_prior(self, device: torch.device, dtype: torch.dtype) -> RandomWeightPipeline:
        pipe = self.create_pipeline(*self.create_networks(device, dtype))
        pipe.set_progress_bar_config(disable=True)
        embeddings = {
            name: torch.randn(1, *shape).to(device, dtype) for name, shape in self.embedding_shapes.items()
        }
        return RandomWeightPipeline(pipe, height=self.image_size, width=self.image_size, **embeddings)


def _create_sd15_pipeline(unet: Any, vae: Any) -> Any:
    scheduler = diffusers.DDIMScheduler(clip_sample=False, **SCHEDULER_CONFIG)
    return diffusers.StableDiffusionPipeline(
        vae, None, None, unet, scheduler, None, None, requires_safety_checker=False
    )


def _create_sdxl_pipeline(unet: Any, vae: Any) -> Any:
    scheduler = diffusers.EulerDiscreteScheduler(**SCHEDULER_CONFIG)
    return diffusers.StableDiffusionXLPipeline(
        vae, None, None, None, None, unet, scheduler, add_watermarker=False
    )


def _create_flux_pipeline(transformer: Any, vae: Any) -> Any:
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler(use_dynamic_shifting=True)
    return diffusers.FluxPipeline(scheduler, vae, None, None, None, None, transformer)


SD15 = PipelineSpec(
    name="SD 1.5",
    create_pipeline=_create_sd15_pipeline,
    denoiser_class="UNet2DConditionModel",
    denoiser_config={"sample_size": 64, "cross_attention_dim": 768},
    vae_config=VAE_CONFIG,
    embedding_shapes=dict.fromkeys(["prompt_embeds", "negative_prompt_embeds"], (77, 768)),
    image_size=512,
    memory_gb=4,
)
SDXL = PipelineSpec(
    name="SDXL",
    create_pipeline=_create_sdxl_pipeline,
    denoiser_class="UNet2DConditionModel",
    denoiser_config={
        "sample_size": 128,
        "down_block_types": ["DownBlock2D", *["CrossAttnDownBlock2D"] * 2],
        "up_block_types": [*["CrossAttnUpBlock2D"] * 2, "UpBlock2D"],
        "block_out_channels": (320, 640, 1280),
        "transformer_layers_per_block": (1, 2, 10),
        "attention_head_dim": (5, 10, 20),
        "cross_attention_dim": 2048,
        "use_linear_projection": True,
        "addition_embed_type": "text_time",
        "addition_time_embed_dim": 256,
        "projection_class_embeddings_input_dim": 2816,
    },
    vae_config=VAE_CONFIG,
    embedding_shapes={"prompt_embeds": (77, 2048), "pooled_prompt_embeds": (1280,)},
    image_size=1024,
    memory_gb=11,
)
FLUX = PipelineSpec(
    name="Flux",
    create_pipeline=_create_flux_pipeline,
    denoiser_class="FluxTransformer2DModel",
    denoiser_config={"guidance_embeds": True},
    vae_config={**VAE_CONFIG, "latent_channels": 16, "shift_factor": 0.1159, "scaling_factor": 0.3611},
    embedding_shapes={"prompt_embeds": (512, 4096), "pooled_prompt_embeds": (768,)},
    image_size=1024,
    memory_gb=36,
)
PIPELINE_SPECS = (SD15, SDXL, FLUX)


def _create_conv_block(in_channels: int, out_channels: int, kernel_size: int, stride: int = 1) -> nn.Module:
    layer = nn.Conv2d(in_channels, out_channels, kernel_size, stride, kernel_size // 2, bias=False)
    return nn.Sequential(layer, nn.BatchNorm2d(out_channels))


class _Bottleneck(nn.Module):
    def __init__(self, in_channels: int, width: int, stride: int) -> None:
        super().__init__()
        self.shortcut = (
            nn.Identity()
            if in_channels == 4 * width
            else _create_conv_block(in_channels, 4 * width, 1, stride)
        )
        self.residual = nn.Sequential(
            _create_conv_block(in_channels, width, 1),
            nn.ReLU(),
            _create_conv_block(width, width, 3, stride),
            nn.ReLU(),
            _create_conv_block(width, 4 * width, 1),
        )

    def forward(self, x: Tensor) -> Tensor:
        return torch.relu(self.shortcut(x) + self.residual(x))


class ResNet50(Backbone):
    """The architecture of the paper's teacher."""

    size, half_precision = 224, True

    def __init__(self) -> None:
        super().__init__()
        layers, in_channels = [_create_conv_block(3, 64, 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1)], 64
        for width, depth, stride in ((64, 3, 1), (128, 4, 2), (256, 6, 2), (512, 3, 2)):
            for block in range(depth):
                layers.append(_Bottleneck(in_channels, width, 1 if block else stride))
                in_channels = 4 * width
        self.model = nn.Sequential(
            *layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(in_channels, 1000)
        )

    def forward(self, rgb: Tensor) -> Tensor:
        return self.model(self.preprocess(rgb))
